"""Three steps of a transformer with 302 million parameters, under DDP with AdamW."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = [
    nn.TransformerEncoderLayer(1024, 16, 4096, 0.0, "gelu", batch_first=True) for _ in range(24)
]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(1024, 64)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range(3):
    model(torch.randn(2, 64, 1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
