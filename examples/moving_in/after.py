import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardcheck


# From MultiProcessTestCase, or DeepSpeed's DistributedTest.
@pytest.mark.world(size=2)
def test_sum(world):
    x = torch.tensor([world.rank + 1.0], device=world.device)
    dist.all_reduce(x)
    assert x.item() == 3


# From FSDPTest.
@pytest.mark.world(size=2)
@pytest.mark.parametrize("reshard", [True, False])
def test_parity(world, reshard):
    shardcheck.check_parity(
        world,
        model=lambda: nn.Linear(5, 7),
        batch=lambda rank: torch.randn(4, 5),
        loss=lambda model, x: model(x).square().mean(),
        shard=lambda model, mesh: fully_shard(model, mesh=mesh, reshard_after_forward=reshard),
    )


# For a library that insists on starting the process group.
@pytest.mark.world(size=2, init_group=False)
def test_accelerate(world):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=world.device.type == "cpu")
    ranks = accelerator.gather(torch.tensor([world.rank], device=accelerator.device))
    assert ranks.tolist() == [0, 1]
