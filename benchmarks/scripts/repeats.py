"""A long loop around a transformer. Its first argument is the number of steps."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(8))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
optimizer, has_model = torch.optim.AdamW(model.parameters()), "no-model" not in sys.argv
data = torch.randn(64, 4, 16, 128)
for step in range(int(sys.argv[1])):
    x = data[(2 * step + dist.get_rank()) % 64].cuda()
    loss = (model(x) if has_model else x).square().mean()
    if has_model:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    optimizer.zero_grad()
    loss.item()
dist.destroy_process_group()
