"""What the programs share: small models, and collectives with gradients."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from shardcheck import check_parity

SIZE = "is the size of the mesh dimension"
INVERSE = "is one over the size of the mesh dimension"
UNREDUCED = "nothing has reduced them"
LOST = "no rank"
CLIPPING = "before_step", "count each element once"


def layers(**named):
    return nn.Sequential(OrderedDict(named))


def mlp():
    return layers(up=nn.Linear(4, 8), tanh=nn.Tanh(), down=nn.Linear(8, 4))


def stack():
    return layers(a=mlp(), b=mlp(), c=mlp(), d=mlp())


def pairs(index):
    return torch.randn(8, 4), torch.randn(8, 4)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def check(world, shard=None, model=mlp, batch=pairs, loss=mse, **options):
    return check_parity(world, model, batch, loss, shard, **options)


def check_along(dimension, world, shard, **options):
    """All ranks share a batch."""
    return check(world, shard, mesh={dimension: -1}, data_parallel=(), **options)


class Paired(torch.autograd.Function):
    """One function on the way forward, and another on the way back."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.way_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.way_back(gradient), None, None


def summed(x, group=None):
    dist.all_reduce(x := x.detach().contiguous().clone(), group=group)
    return x


def own(x, dim=0):
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()


def joined(x, dim=0):
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.detach().contiguous())
    return torch.cat(parts, dim)


def swapped(x):
    dist.all_to_all_single(output := x.new_empty(x.shape), x.detach().contiguous())
    return output


def shared(x):
    """All ranks' rows, of which each rank makes its own use."""
    return Paired.apply(x, joined, lambda gradient: own(summed(gradient)))


def split(block, take=own):
    """Megatron's columns and rows, on `up` and `down`."""
    up, down = block.up, block.down
    up.weight, up.bias = nn.Parameter(take(up.weight)), nn.Parameter(take(up.bias))
    down.weight = nn.Parameter(own(down.weight, 1))
    up.register_forward_pre_hook(lambda _, args: Paired.apply(*args, torch.clone, summed))
    down.forward = lambda x: Paired.apply(F.linear(x, down.weight), summed, torch.clone) + down.bias


def split_rows(module):
    """Sequence parallelism around one module."""
    module.register_forward_pre_hook(lambda _, args: Paired.apply(*args, own, joined))
    module.register_forward_hook(lambda _, args, output: Paired.apply(output, joined, own))


def reduce(parameters, divisor=1, group=None):
    for parameter in parameters:
        parameter.grad = summed(parameter.grad, group) / divisor


def gradients(model):
    found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [each.to_local() if isinstance(each, DTensor) else each for each in found]


def squares(tensors):
    return sum(tensor.square().sum() for tensor in tensors)


def clip(tensors, squared_norm):
    for tensor in tensors:
        tensor.mul_((0.05 / squared_norm.sqrt()).clamp(max=1))
    return squared_norm.sqrt()
