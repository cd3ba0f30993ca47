"""The class swap, and what it must not harm."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Model, Stack
from shardcheck_suites.support.training import (
    as_one,
    by_child,
    shard_blocks,
    train,
    units,
)

pytestmark = pytest.mark.world(size=2)


@pytest.mark.covers("test_fully_shard_state.py::TestFullyShardState::test_fully_shard_state")
def test_each_unit_has_a_state_of_its_own(world):
    states = [internals.state_of(unit) for unit in units(shard_blocks(Stack(), world.mesh()))]

    assert None not in states and len(set(states)) == 4


@pytest.mark.covers("test_fully_shard_state.py::TestFullyShardState::test_fully_shard_reapply")
def test_a_module_is_sharded_only_once(world):
    model = fully_shard(MLP(), mesh=world.mesh())

    with pytest.raises(AssertionError, match="can only be applied to a module once"):
        fully_shard(model, mesh=world.mesh())


@pytest.mark.covers("test_fully_shard_state.py::TestFullyShardState::test_fully_shard_cls")
def test_the_class_gains_fsdp_methods_and_keeps_its_own(world):
    model, other = (fully_shard(MLP(), mesh=world.mesh()) for _ in range(2))

    assert isinstance(model, MLP) and isinstance(model, FSDPModule)
    assert type(model).__name__ == "FSDPMLP" and type(model) is type(other)
    assert not isinstance(model.up, FSDPModule)


@pytest.mark.covers("test_fully_shard_state.py::TestFullyShardState::test_fully_shard_cls")
def test_a_slice_of_a_sharded_sequential_is_plain(world):
    model = fully_shard(nn.Sequential(MLP(), MLP(), MLP()), mesh=world.mesh())

    assert type(model[:2]) is nn.Sequential and list(model[:2]) == [model[0], model[1]]


@pytest.mark.covers("test_fully_shard_state.py::TestFullyShardState::test_fully_shard_deepcopy")
def test_deepcopy_is_refused(world):
    with pytest.raises(AssertionError, match="does not support deepcopy"):
        copy.deepcopy(fully_shard(MLP(), mesh=world.mesh()))


def family(order):
    """A child with no `__init__` of its own, a plain parent and an `nn.Module` parent."""

    class Plain:
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.greeting = "from the plain parent"

        def describe(self):
            return "plain"

    class Layered(MLP):
        def describe(self):
            return "module"

    return type(
        "Child", (Plain, Layered) if order == "plain_first" else (Layered, Plain), {}
    ), Plain


@pytest.mark.parametrize("order", ["plain_first", "module_first"])
def test_multiple_inheritance_keeps_its_method_order(world, order):
    child, plain = family(order)
    before, described = child.__mro__, child().describe()

    model = train(world, child, as_one(), steps=1).model

    assert type(model).__mro__[1:] == (FSDPModule, *before)
    assert isinstance(model, child) and isinstance(model, plain)
    assert model.describe() == described


@pytest.mark.parametrize("maker", ["original_class", "swapped_class"])
def test_new_instances_still_run_every_parents_init(world, maker):
    child, plain = family("plain_first")
    namespaces = [dict(vars(cls)) for cls in child.__mro__]
    sharded = fully_shard(child(), mesh=world.mesh())

    fresh = (child if maker == "original_class" else type(sharded))(3, hidden=4)

    assert type(fresh) is child and not isinstance(fresh, FSDPModule)
    assert (fresh.greeting, fresh.up.weight.shape) == ("from the plain parent", (4, 3))
    assert child.__init__ is plain.__init__
    assert [dict(vars(cls)) for cls in child.__mro__] == namespaces


class Watching(nn.Linear):
    def __setattr__(self, name, value):
        if name == "weight":
            vars(self).setdefault("kinds", []).append(isinstance(value, DTensor))
        super().__setattr__(name, value)


@pytest.mark.parametrize("owner", ["unit", "child", "second_owner"])
def test_an_overridden_setattr_sees_shards_and_whole_parameters(world, owner):
    watching = Watching(5, 5)
    model = watching if owner == "unit" else nn.Sequential(nn.Linear(5, 5), watching)
    if owner == "second_owner":
        watching.weight = model[0].weight
    watching.kinds.clear()

    fully_shard(model, mesh=world.mesh(), reshard_after_forward=True)
    model(torch.ones(2, 5, device=world.device)).sum().backward()

    assert watching.kinds == [True, False, True, False, True]


def test_a_module_that_caches_its_weight_in_setattr_trains(world):
    class Caching(nn.Linear):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "weight":
                vars(self)["cached"] = value

        def forward(self, x):
            return x @ self.cached.T + self.bias

    class Outer(Model):
        def __init__(self):
            super().__init__()
            self.layer = Caching(5, 7)

        def forward(self, x):
            return self.layer(x)

    train(world, Outer, by_child())
