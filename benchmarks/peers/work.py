"""The same work for every harness: 4 classes of 6 FSDP2 parity tests at 4 ranks."""

import copy

import torch
import torch.nn as nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANKS, CLASSES, TESTS = 4, 4, 6


def parity(rank: int, seed: int) -> None:
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(17, 17) for _ in range(3)))
    reference, batch = copy.deepcopy(model), torch.randn(RANKS, 2, 17)
    mesh = init_device_mesh("cpu", (RANKS,))
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    model(batch[rank]).pow(2).mean().backward()
    reference(batch).pow(2).mean().backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), want.grad)


def classes(base: type, module: dict) -> None:
    for c in range(CLASSES):
        tests = {f"test_{t}": (lambda self, s=c * TESTS + t: self.body(s)) for t in range(TESTS)}
        for name, test in tests.items():
            test.__name__ = name
        module[f"Test{c}"] = type(f"Test{c}", (base,), tests | {"__module__": module["__name__"]})
