"""A long loop around a transformer. It writes down the median time of a step."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(8))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
optimizer, has_model = torch.optim.AdamW(model.parameters()), "no-model" not in sys.argv
data, times = torch.randn(64, 4, 16, 128), []
for step in range(3000):
    began, x = time.perf_counter(), data[(2 * step + dist.get_rank()) % 64].cuda()
    loss = (model(x) if has_model else x).square().mean()
    if has_model:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    optimizer.zero_grad()
    loss.item()
    times.append(time.perf_counter() - began)
with open("milliseconds", "a") as file:
    print(statistics.median(times) * 1000, file=file)
dist.destroy_process_group()
