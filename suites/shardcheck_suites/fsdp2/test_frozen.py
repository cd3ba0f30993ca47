from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardcheck_suites.support.models import Model, Stack
from shardcheck_suites.support.schedules import scheduled
from shardcheck_suites.support.training import (
    by_block,
    by_child,
    recompute,
    shard_blocks,
    step,
    train,
    units,
)

pytestmark = pytest.mark.world(size=4)


def freeze_weights(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    return model


def events(world, model):
    with scheduled(model) as trace:
        step(world, model)
    return [f"{call.op} {call.unit}".strip() for call in trace]


@pytest.mark.covers(
    "test_fully_shard_frozen.py::TestFullyShardFrozen::test_train_mixed_requires_grad_per_group"
)
@pytest.mark.parametrize("reshard", [True, False, 2])
@pytest.mark.parametrize("how", ["none", "composable"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_only_the_trainable_part_of_a_unit_is_reduced(world, reshard, how, when):
    def shard(model, mesh):
        recompute(model, how)
        shard_blocks(
            freeze_weights(model) if when == "before" else model,
            mesh,
            reshard_after_forward=reshard,
        )
        if when == "after":
            freeze_weights(model)

    parity = train(world, partial(Stack, 8, 12, depth=2), shard, steps=2)

    assert [call.shapes for call in parity.traces[-1].of("reduce_scatter")] == [
        [[20]],
        [[20]],
        [[8]],
    ]
    order = events(world, parity.model)
    assert order.index("reduce_scatter blocks.1") < order.index("-- backward of blocks.0")


class Chain(Model):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.blocks[::2].requires_grad_(False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


@pytest.mark.covers(
    "test_fully_shard_frozen.py::TestFullyShardFrozen::test_train_mixed_requires_grad_across_groups"
)
@pytest.mark.parametrize("reshard", [True, False, 2])
@pytest.mark.parametrize("thaws", [False, True], ids=["frozen", "thawed"])
def test_frozen_units_between_trainable_ones(world, reshard, thaws):
    def loss(model, numbered):
        step, batch = numbered
        if step == 2:
            with torch.no_grad():
                model(batch)
        if step == 3 and thaws:
            for unit in units(model):
                unit.reshard()
            model.requires_grad_()
        return model.loss(batch)

    parity = train(world, Chain, by_block(reshard_after_forward=reshard), loss, numbered=True)

    reduced = [3, 2, 1, 0] if thaws else [3, 1]
    assert parity.traces[-1].of("reduce_scatter").units == [f"blocks.{index}" for index in reduced]
    order = events(world, parity.model)
    assert order.index("reduce_scatter blocks.3") < order.index("-- backward of blocks.2")


class Rounds(Model):
    def __init__(self):
        super().__init__()
        self.stem, self.trained, self.frozen = (nn.Linear(5, 5) for _ in range(3))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = self.stem(x)
        for _ in range(3):
            x = self.frozen(self.trained(x).tanh())
            with torch.no_grad():
                x += self.trained(x)
        return x


@pytest.mark.covers(
    "test_fully_shard_frozen.py::TestFullyShardFrozen::test_multi_forward_mixed_requires_grad"
)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_trainable_and_frozen_units_in_a_loop(world, reshard):
    train(world, Rounds, by_child(reshard_after_forward=reshard))


def test_a_parameter_frozen_after_training_gets_no_more_gradients(world):
    def loss(model, numbered):
        step, batch = numbered
        model.stem.bias.requires_grad_(step == 1)
        return model.loss(batch)

    model = train(
        world, Stack, lambda model, mesh: fully_shard(model, mesh=mesh), loss, numbered=True
    ).model

    assert model.stem.bias.grad is None


@pytest.mark.covers(
    "test_fully_shard_frozen.py::TestFullyShardFrozen::test_train_mixed_requires_grad_across_groups"
)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_frozen_units_with_no_root_around_them(world, reshard):
    def shard(model, mesh):
        for block in model.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=reshard)

    trace = train(world, Chain, shard, steps=2).traces[-1]

    assert len(trace.of("reduce_scatter")) == 2
