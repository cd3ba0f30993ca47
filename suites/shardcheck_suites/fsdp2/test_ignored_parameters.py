import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.parallel import DistributedDataParallel

from shardcheck import record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import HOST, MLP, Model
from shardcheck_suites.support.training import (
    is_sharded,
    step,
    train,
)


class Nest(Model):
    def __init__(self, depth=3):
        super().__init__()
        self.layer = nn.Linear(5, 5)
        self.scale = nn.Parameter(torch.randn(5))
        self.inner = Nest(depth - 1) if depth > 1 else nn.Identity()

    def forward(self, x):
        return self.inner(self.layer(x).tanh() * self.scale)


@pytest.mark.covers(
    "test_fully_shard_ignore_params.py::TestFullyShardIgnoreParams::test_ddp_A_fsdp_B_ddp_C"
)
def test_ddp_around_and_inside_a_sharded_module(world):
    def shard(model, mesh):
        middle = model.inner
        fully_shard(middle.layer, mesh=mesh)
        fully_shard(middle, mesh=mesh, ignored_params=set(middle.inner.parameters()))
        internals.ignore_in_ddp(
            model, [n for n, p in model.named_parameters() if isinstance(p, DTensor)]
        )
        return DistributedDataParallel(model)

    with implicit_replication():
        model = train(world, Nest, shard, lambda model, batch: model(batch).square().mean()).model

    sharded = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    assert sharded == ["inner", "inner.layer"]
    assert not is_sharded(model.inner.inner)


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize(
    "ignored", ["down.bias", "down.weight down.bias", "up.weight up.bias down.weight down.bias"]
)
def test_ignored_parameters_are_neither_sharded_nor_reduced(world, ignored):
    model = MLP(4, 6).to(world.device)
    kept = {name: model.get_parameter(name) for name in ignored.split()}
    elements = sum(p.numel() for name, p in model.named_parameters() if name not in kept)
    fully_shard(model, mesh=world.mesh(), ignored_params=set(kept.values()))

    with record_collectives() as trace:
        step(world, model)

    for name, parameter in model.named_parameters():
        assert (parameter is kept.get(name)) != isinstance(parameter, DTensor)
        assert parameter.grad is not None
    assert [call.shapes for call in trace.of("reduce_scatter")] == (
        [[[elements]]] if elements else []
    )


def test_the_buffer_of_an_ignored_module_still_moves(world):
    model = nn.Sequential(MLP(), nn.Sequential(MLP(buffer=True)))

    fully_shard(model, mesh=world.mesh(), ignored_params=set(model[1].parameters()))

    assert (model[1][0].shift.device, model[1][0].up.weight.device) == (world.device, HOST)


def test_a_module_is_left_alone_only_if_all_of_its_state_is_ignored(world):
    whole, buffered, part = MLP(), MLP(buffer=True), nn.Sequential(nn.Sequential(MLP()))
    ignored = {*whole.parameters(), *buffered.parameters(), *part[0][0].up.parameters()}
    model = nn.Sequential(whole, buffered, part)

    fully_shard(model, mesh=world.mesh(), ignored_params=ignored)

    managed = {m for m in model.modules() if internals.dynamo_takes_for_sharded(m)}
    assert managed == {model, buffered, part, part[0], part[0][0], part[0][0].down}
