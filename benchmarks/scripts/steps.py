"""A DDP script for `benchmarks/watch.py`. It prints how long its steps took."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn

steps, tokens = map(int, sys.argv[1:])
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
began = time.monotonic()
for _ in range(steps):
    model(torch.randn(8, tokens, 128)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print("seconds:", time.monotonic() - began)
dist.destroy_process_group()
