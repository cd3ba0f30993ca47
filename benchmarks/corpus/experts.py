"""Expert and context parallelism."""

import torch
import torch.distributed as dist
from parts import (
    CLIPPING,
    INVERSE,
    SIZE,
    Paired,
    check,
    check_along,
    clip,
    gradients,
    joined,
    layers,
    mse,
    own,
    reduce,
    shared,
    squares,
    summed,
    swapped,
)
from reports import report
from torch import nn
from torch.nn import functional as F


class Experts(nn.Module):
    """Half of the tokens go to each of two."""

    def __init__(self):
        super().__init__()
        self.experts, self.dense = nn.Parameter(torch.randn(2, 4, 4)), nn.Linear(4, 4)
        self.exchange = torch.clone

    def forward(self, x):
        return self.exchange(self.exchange(self.dense(x).view(2, -1, 4)) @ self.experts).view_as(x)


def place_experts(model, mesh):
    model.experts = nn.Parameter(own(model.experts))
    model.exchange = lambda x: Paired.apply(x, swapped, swapped)


def check_experts(world, divisor=2, **options):
    def run(model, batch):
        mse(model, batch).backward()
        reduce(model.dense.parameters(), 2)
        model.experts.grad /= divisor

    check(world, place_experts, Experts, mesh={"ep": 2}, run=run, **options)


@report("pytorch/pytorch/issues/160285", "gradient of experts", f"{SIZE} 'ep'")
def experts_gradients_are_not_divided(world, faulty):
    check_experts(world, divisor=1 if faulty else 2)


@report("deepspeedai/DeepSpeed/pull/5259", *CLIPPING)
def experts_norms_are_averaged(world, faulty):
    def before_step(model):
        experts, *dense = every = gradients(model)
        total = summed(squares(experts)) / (dist.get_world_size() if faulty else 1)
        return clip(every, total + squares(dense))

    check_experts(world, before_step=before_step)


@report("NVIDIA/Megatron-LM/pull/5916", *CLIPPING)
def some_experts_are_left_out_of_the_norm(world, faulty):
    def before_step(model):
        experts, *dense = every = gradients(model)
        is_counted = not faulty or dist.get_rank() == 0
        return clip(every, summed(squares(experts) * is_counted) + squares(dense))

    check_experts(world, before_step=before_step)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 2), nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, x):
        shares = self.router(x).softmax(1)
        return self.mix(x, shares), shares.square().mean()

    def mix(self, x, shares):
        return torch.einsum("te,ti,eio->to", shares, x, self.experts)


@report("NVIDIA-NeMo/Automodel/pull/2995", r"gradient of router\.", "all_gather passes no gradient")
def routing_shares_are_gathered_with_no_gradient(world, faulty):
    def shard(model, mesh):
        def mix(x, shares):
            shares = own(joined(shares) if faulty else shared(shares), 1)
            return Paired.apply(
                Mixture.mix(model, shared(x), shares), lambda y: own(summed(y)), joined
            )

        model.experts, model.mix = nn.Parameter(own(model.experts)), mix

    def loss(model, batch):
        output, balance = model(batch[0])
        return F.mse_loss(output, batch[1]) + 0.1 * balance

    def run(model, batch):
        loss(model, batch).backward()
        reduce(model.router.parameters(), 2)
        model.experts.grad /= 2

    check(world, shard, Mixture, loss=loss, run=run)


def replicate(model, mesh):
    pass


@report("NVIDIA/Megatron-LM/issues/906", f"{SIZE} 'cp'")
def loss_is_scaled_by_the_context_ranks(world, faulty):
    def run(model, batch):
        share = mse(model, [own(tensor) for tensor in batch]) / 2
        (Paired.apply(share, summed, torch.clone) * 2).backward()
        reduce(model.parameters(), 1 if faulty else 2)

    check_along("cp", world, replicate, run=run)


@report("NVIDIA/Megatron-LM/issues/3943", r"gradient of ahead\.", f"{INVERSE} 'cp'")
def second_heads_loss_is_divided_again(world, faulty):
    def loss(model, batch, scale=1.0):
        hidden = model.body(batch[0]).tanh()
        ahead = F.mse_loss(model.ahead(hidden), batch[1].cos())
        return F.mse_loss(model.head(hidden), batch[1]) + 0.1 * scale * ahead

    def run(model, batch):
        loss(model, [own(tensor) for tensor in batch], 1 / 2 if faulty else 1).backward()
        reduce(model.parameters(), 2)

    def model():
        return layers(body=nn.Linear(4, 4), head=nn.Linear(4, 4), ahead=nn.Linear(4, 4))

    check_along("cp", world, replicate, model=model, loss=loss, run=run)


@report("verl-project/verl/pull/4250", "labels|targets")
def labels_are_shifted_after_the_split(world, faulty):
    def run(model, batch):
        labels = own(batch[0]).roll(-1, 0) if faulty else own(batch[0].roll(-1, 0))
        mse(model, (own(batch[0]), labels)).backward()
        reduce(model.parameters(), 2)

    def loss(model, batch):
        return mse(model, (batch[0], batch[0].roll(-1, 0)))

    check_along("cp", world, replicate, loss=loss, run=run)
