"""Trains a transformer under DDP with AdamW: transformer.py LAYERS WIDTH STEPS [CHECKPOINT]

With a checkpoint's name, it saves after its second step, and resumes if that file is there.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

layers, width, steps = map(int, sys.argv[1:4])
checkpoint, has_gpu = "".join(sys.argv[4:]), torch.cuda.is_available()
dist.init_process_group("nccl" if has_gpu else "gloo")
device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu"
blocks = (
    nn.TransformerEncoderLayer(width, 16, 4 * width, 0.0, "gelu", batch_first=True)
    for _ in range(layers)
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks, nn.Linear(width, 64)).to(device))
optimizer, start = torch.optim.AdamW(model.parameters(), 1e-4), 0
if os.path.exists(checkpoint):
    start, weights, state = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    del weights, state
for step in range(start, steps):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    model(torch.randn(2, 64, width, generator=generator).to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if checkpoint and step == 1 and dist.get_rank() == 0:
        torch.save([step + 1, model.state_dict(), optimizer.state_dict()], checkpoint)
dist.destroy_process_group()
