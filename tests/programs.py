"""Small parallel programs, which the tests of `check_parity` run rightly and with a fault."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from shardcheck import ParityError, check_parity

FAULTY = pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])


def fails(message, faulty=True):
    return pytest.raises(ParityError, match=f"(?s){message}") if faulty else nullcontext()


def mlp(dropout=0.0, depth=2):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Dropout(dropout))
            for _ in range(depth)
        )
    )


def pairs(index):
    return torch.randn(4, 4), torch.randn(4, 4)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def check(world, shard=None, model=mlp, batch=pairs, loss=mse, **options):
    return check_parity(world, model, batch, loss, shard, **options)


def ddp(**options):
    return lambda model, mesh: DistributedDataParallel(model, **options)


class Collective(torch.autograd.Function):
    """Megatron's pair: a sum in one direction, and nothing in the other."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return summed(x, group) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.in_forward else summed(gradient, ctx.group), None, None


def summed(x, group=None):
    dist.all_reduce(x := x.contiguous().clone(), group=group)
    return x


class Columns(nn.Module):
    """Takes the place of an `nn.Linear`. `fused` projections are split one by one."""

    def __init__(self, linear, mesh, fused=1):
        super().__init__()
        self.group, self.sums_gradient = mesh.get_group(), True
        for name, whole in linear.named_parameters():
            parts = [p.tensor_split(mesh.size())[mesh.get_local_rank()] for p in whole.chunk(fused)]
            setattr(self, name, nn.Parameter(torch.cat(parts)))

    def forward(self, x):
        x = Collective.apply(x, self.group, False) if self.sums_gradient else x
        return F.linear(x, self.weight, self.bias)


class Rows(nn.Module):
    def __init__(self, linear, mesh):
        super().__init__()
        self.group, self.sums = mesh.get_group(), True
        part = linear.weight.tensor_split(mesh.size(), 1)[mesh.get_local_rank()]
        self.weight, self.bias = nn.Parameter(part.clone()), linear.bias

    def forward(self, x):
        x = F.linear(x, self.weight)
        return (Collective.apply(x, self.group, True) if self.sums else x) + self.bias


def megatron(model, mesh):
    for block in model:
        block[0], block[2] = Columns(block[0], mesh), Rows(block[2], mesh)


def check_split(world, shard=megatron, **options):
    return check(world, shard, mesh={"tp": -1}, data_parallel=(), **options)


def pipeline(world, kind=ScheduleGPipe, microbatches=2, **options):
    """Each block is a stage, and the blocks go round the ranks."""

    def shard(model, mesh):
        line = mesh["pp"]
        stages = [
            PipelineStage(block, number, len(model), world.device, group=line.get_group())
            for number, block in enumerate(model)
            if number % line.size() == line.get_local_rank()
        ]
        stages = stages if len(stages) > 1 else stages[0]
        return kind(stages, microbatches, loss_fn=F.mse_loss, **options)

    return shard


def step(world, schedule, batch):
    is_first = world.rank < world.size // 2
    schedule.step(batch[0]) if is_first else schedule.step(target=batch[1])
