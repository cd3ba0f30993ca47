"""Which parameters a module shows at each moment: shards, or whole tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardcheck import assert_gradients_match, assert_matches, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Stack
from shardcheck_suites.support.schedules import tally
from shardcheck_suites.support.training import (
    assert_parameters_match,
    by_child,
    is_sharded,
    shard_blocks,
    step,
    units,
    with_reference,
)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_param_registration_after_forward",
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_param_registration_after_backward",
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("reshard", "root_sharded", "block_sharded"),
    [
        (True, True, True),
        (False, False, False),
        (2, True, True),
        (1, False, False),
        (None, False, True),
    ],
    ids=["True", "False", "2", "1", "None"],
)
@pytest.mark.parametrize("ending", ["backward", "reshard"])
def test_parameters_after_forward_and_afterwards(
    world, reshard, root_sharded, block_sharded, ending
):
    model, batch, reference = with_reference(world, Stack(8, 12, depth=1))
    shard_blocks(model, world.mesh(), reshard_after_forward=reshard)
    shards = list(model.parameters())
    assert is_sharded(model)

    loss = model.loss(batch)

    assert (is_sharded(model.stem), is_sharded(model.blocks)) == (root_sharded, block_sharded)
    assert_parameters_match(model, reference, exact=True)
    assert all(type(p) is nn.Parameter or isinstance(p, DTensor) for p in model.parameters())
    assert all(p.requires_grad for p in model.parameters())
    if ending == "backward":
        loss.backward()
        assert_gradients_match(model, reference)
    else:
        for unit in units(model):
            unit.reshard()
    assert all(now is before for now, before in zip(model.parameters(), shards, strict=True))
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.world(size=4)
def test_resharding_to_two_ranks_holds_half(world):
    model = MLP(4, 8)
    model.down.bias.requires_grad_(False)
    fully_shard(model, mesh=world.mesh(), reshard_after_forward=2)

    with torch.no_grad():
        model(model.example().to(world.device))

    assert model.up.weight.placements == (Replicate(), Shard(0))
    assert model.up.weight.device_mesh.mesh.tolist() == [[0, 1], [2, 3]]
    assert model.up.weight.to_local().untyped_storage().nbytes() == 4 * 4 * 4
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False]


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardUnshardMultiThread::test_unshard_without_lazy_init"
)
@pytest.mark.world(size=[1, 3])
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
def test_unshard_before_any_forward(world, async_op):
    model = MLP()
    reference = copy.deepcopy(model)
    fully_shard(model, mesh=world.mesh())

    handle = model.unshard(async_op=True) if async_op else model.unshard()

    if async_op:
        assert is_sharded(model)
        handle.wait()
    else:
        assert handle is None
    assert not is_sharded(model)
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.world(min_size=2)
def test_unshard_and_wait_may_be_repeated(world):
    model = fully_shard(MLP(), mesh=world.mesh())

    with record_collectives() as trace:
        first, second = model.unshard(async_op=True), model.unshard(async_op=True)
        first.wait()
        second.wait()
        model.unshard()
        model.reshard()
        model.unshard(async_op=True)
        first.wait()  # A handle that was used has nothing to do with the next gather.

    assert tally(trace) == {"all_gather": 2}
    assert is_sharded(model)
    model.unshard()


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardUnshardMultiThread::test_unshard_no_param_group"
)
def test_unshard_of_a_root_without_parameters_does_nothing(world):
    model = MLP()
    by_child()(model, world.mesh())

    with record_collectives() as trace:
        model.unshard(async_op=True).wait()
        model.reshard()

    assert not trace and is_sharded(model)


@pytest.mark.world(min_size=2)
def test_reshard_frees_the_gathered_storage(world):
    model = fully_shard(MLP(), mesh=world.mesh())
    model.unshard()
    gathered = model.up.weight
    assert gathered.untyped_storage().nbytes() == 8 * 5 * 4

    model.reshard()

    assert gathered.untyped_storage().nbytes() == 0
    model.unshard()
    assert model.up.weight is gathered


@pytest.mark.parametrize("recurse", [True, False])
def test_set_reshard_after_backward_keeps_parameters_for_the_next_forward(world, recurse):
    model = shard_blocks(Stack(), world.mesh())
    model.set_reshard_after_backward(False, **({} if recurse else {"recurse": False}))

    step(world, model)

    assert not is_sharded(model.stem)
    assert is_sharded(model.blocks) != recurse
    model.set_reshard_after_backward(True)
    step(world, model)
    assert is_sharded(model)


def test_converting_a_gathered_module_reshards_it_first(world):
    model = MLP()
    reference = copy.deepcopy(model)
    fully_shard(model, mesh=world.mesh()).unshard()

    assert model.to(world.device) is model

    assert is_sharded(model)
    assert_matches(model.up.weight, reference.up.weight, exact=True)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_modules_to_run_forward_empty_for_single_module"
)
def test_a_unit_of_one_module_never_waits_for_other_members(world):
    model = MLP()
    by_child()(model, world.mesh())
    seen = []
    model.up.register_forward_pre_hook(
        lambda module, _: seen.append(internals.members_yet_to_run(module))
    )

    step(world, model)

    assert not any([*seen, *map(internals.members_yet_to_run, units(model))])


def test_user_hooks_see_whole_parameters_before_forward_and_shards_after(world):
    model, seen = MLP(), []
    model.register_forward_pre_hook(lambda module, _: seen.append(is_sharded(module)))
    model.register_forward_hook(lambda module, *_: seen.append(is_sharded(module)))
    fully_shard(model, mesh=world.mesh(), reshard_after_forward=True)
    model.register_forward_hook(lambda module, *_: seen.append(is_sharded(module)))

    step(world, model)

    assert seen == [False, False, True]


def test_user_hooks_on_the_members_of_a_list_see_whole_parameters(world):
    model, seen = MLP(), []
    for member in (model.up, model.down):
        member.register_forward_pre_hook(lambda module, _: seen.append(is_sharded(module)))
        member.register_forward_hook(lambda module, *_: seen.append(is_sharded(module)))
    fully_shard([model.up, model.down], mesh=world.mesh())
    fully_shard(model, mesh=world.mesh())

    step(world, model)

    assert seen == [False] * 4 and is_sharded(model)


def test_a_list_is_resharded_when_its_last_member_raises(world):
    model = MLP()
    fully_shard([model.up, model.down], mesh=world.mesh())
    fully_shard(model, mesh=world.mesh())
    model.down.forward = lambda _: 1 / 0

    with pytest.raises(ZeroDivisionError):
        step(world, model)

    assert is_sharded(model.up) and is_sharded(model.down)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_param_registration_after_forward",
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_param_registration_after_backward",
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2, None])
def test_one_unit_with_uneven_and_empty_shards_after_forward_and_afterwards(world, reshard):
    model, batch, reference = with_reference(world, MLP(3, 9))
    fully_shard(model, mesh=world.mesh(), reshard_after_forward=reshard)

    loss = model.loss(batch)

    assert is_sharded(model) == bool(reshard)
    loss.backward()
    assert is_sharded(model)
    assert_parameters_match(model, reference, exact=True)
    assert_gradients_match(model, reference)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardRegisteredParams::test_param_registration_after_forward"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2, None])
@pytest.mark.parametrize("depth", [0, 2], ids=["one_unit", "nested"])
def test_uneven_and_empty_shards_keep_their_values_through_forward_and_reshard(
    world, reshard, depth
):
    model, batch, reference = with_reference(world, Stack(3, 12, depth))
    shard_blocks(model, world.mesh(), reshard_after_forward=reshard)

    model(batch)

    assert is_sharded(model.stem) == bool(reshard)
    assert [is_sharded(block) for block in model.blocks] == [reshard is not False] * depth
    assert_parameters_match(model, reference, exact=True)
    for unit in units(model):
        unit.reshard()
    assert is_sharded(model)
    assert_parameters_match(model, reference, exact=True)
