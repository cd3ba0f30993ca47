"""The parts of a plain torchrun script, written for CUDA. A script takes only `faulty`."""

import torch
import torch.distributed as dist
from parts import mlp, mse, own
from torch.nn.parallel import DistributedDataParallel


def wrapped(model=None):
    return DistributedDataParallel((model or mlp()).cuda())


def batches(steps=4):
    """This rank's share of each global batch."""
    data = torch.randn(steps, 2, 8, 4, generator=torch.Generator().manual_seed(1))
    return [[own(tensor).cuda() for tensor in batch] for batch in data]


def train(model, data=None, loss=mse, optimizer=None, before_step=None, after_step=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for batch in batches() if data is None else data:
        (value := loss(model, batch)).backward()
        if before_step:
            before_step()
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(value.detach())


def is_main():
    return dist.get_rank() == 0
