"""Many collectives, for `benchmarks/watch.py`. It waits for a look after each tenth."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
dist.broadcast(model.weight.detach(), 0)
dist.broadcast(model.bias.detach(), 0)
for _ in range(10):
    for _ in range(int(sys.argv[1]) // 100):
        model(torch.randn(16, 4)).sum().backward()
        for parameter in [*model.parameters()] * 5:
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print("look")
    time.sleep(0.5)
dist.destroy_process_group()
