"""A DDP script with a bug. `shardcheck compare examples/train.py` finds it."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH, MICROBATCH = 32, 4

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))

torch.manual_seed(0)
inputs = torch.randn(100, BATCH, 16)
targets = inputs.sum(-1, keepdim=True).sin()
layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
model = DistributedDataParallel(layers.cuda(), device_ids=[local_rank])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step, batch in enumerate(zip(inputs, targets, strict=True)):
    own = [tensor.chunk(size)[rank].cuda().split(MICROBATCH) for tensor in batch]
    for x, y in zip(*own, strict=True):
        # The bug: DDP averages over the ranks, so this must divide by one rank's samples.
        loss = (model(x) - y).square().sum() / BATCH
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
