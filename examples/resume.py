"""A DDP script that resumes wrongly. `shardcheck resume examples/resume.py` finds it."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("checkpoint.pt")

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))

torch.manual_seed(0)
inputs = torch.randn(100, size, 8, 16)
model = DistributedDataParallel(nn.Linear(16, 1).cuda(), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

start = 0
if CHECKPOINT.exists():
    state = torch.load(CHECKPOINT, map_location="cpu")
    model.load_state_dict(state["model"])  # The bug: nothing else is loaded.
    start = state["step"]

for step in range(start, 100):
    x = inputs[step, rank].cuda()
    (model(x) - x.sum(-1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if rank == 0 and step % 10 == 9:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"step": step + 1}, CHECKPOINT)

dist.destroy_process_group()
