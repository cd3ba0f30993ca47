import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from shardcheck import assert_gradients_match, assert_matches
from shardcheck_suites.support.models import HOST, MLP, Stack, Transformer
from shardcheck_suites.support.parallel import split_layers
from shardcheck_suites.support.training import (
    assert_parameters_match,
    by_child,
    is_sharded,
    largest_dimension,
    mesh_of,
    shard_blocks,
    train,
    with_reference,
)


def address(tensor):
    return tensor.to_local().data_ptr()


def check_save_and_load(world, model, build, divides_evenly):
    """The state dict aliases the shards, and loading new values reaches the next forward."""
    state, parameters = model.state_dict(), dict(model.named_parameters())
    assert list(state) == list(parameters)
    for name, value in state.items():
        assert isinstance(value, DTensor) and address(value) == address(parameters[name])
    addresses, source = [address(p) for p in parameters.values()], build()
    fresh = {
        name: distribute_tensor(
            whole.to(world.device), old.device_mesh, old.placements, src_data_rank=None
        )
        for (name, old), whole in zip(state.items(), source.state_dict().values(), strict=True)
    }

    model.load_state_dict(fresh)

    assert_parameters_match(model, source, exact=True)
    assert not divides_evenly or [address(p) for p in model.parameters()] == addresses
    batch = source.example()
    assert_matches(model(batch.to(world.device)), source(batch))


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_dp_state_dict_save_load"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize(
    ("width", "choose"), [(2, None), (5, None), (16, largest_dimension)], ids=["2", "5", "columns"]
)
@pytest.mark.parametrize("after_forward", [False, True], ids=["at_once", "while_gathered"])
def test_saving_and_loading_shards(world, layout, width, choose, after_forward):
    build = partial(Stack, width, 2 * width, 1)
    model = shard_blocks(
        build(), mesh_of(world, layout), shard_placement_fn=choose, reshard_after_forward=False
    )
    if after_forward:
        model(model.example().to(world.device))
        assert not is_sharded(model)

    check_save_and_load(world, model, build, width == 16)


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_dp_tp_state_dict_save_load",
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_hsdp_tp_state_dict_save_load",
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_2d_state_dict_correctness",
)
@pytest.mark.parametrize("replicas", [0, 2], ids=["fsdp", "hsdp"])
@pytest.mark.world(size=4, needs="coalesced_gather")
@pytest.mark.parametrize("width", [4, 6])
def test_saving_and_loading_with_tensor_parallelism(world, replicas, width):
    build = partial(MLP, width, 4 * width)
    model = build()
    reference = copy.deepcopy(model)
    mesh = world.mesh(replicate=2, shard=-1, tp=2) if replicas else world.mesh(shard=-1, tp=2)
    split_layers(model, mesh["tp"])
    fully_shard(model, mesh=mesh[mesh.mesh_dim_names[:-1]])

    for name, value in model.state_dict().items():
        assert_matches(value.full_tensor(), reference.state_dict()[name], name, exact=True)
    check_save_and_load(world, model, build, divides_evenly=True)


def test_loading_while_gathered_reaches_the_shards(world):
    model, batch, reference = with_reference(world, MLP())
    fully_shard(model, mesh=world.mesh())
    saved = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        model.up.weight.zero_()
        model(batch)

    model.load_state_dict(saved)

    model.loss(batch).backward()
    assert_gradients_match(model, reference)


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_cached_state_dict"
)
@pytest.mark.world(size=3)
@pytest.mark.parametrize("width", [2, 3, 5])
def test_a_state_dict_taken_early_follows_training(world, width):
    cached = {}

    def shard(model, mesh):
        cached.update(fully_shard(model, mesh=mesh).state_dict())

    model = train(world, partial(MLP, width, width, bias=False), shard).model

    for name, parameter in model.named_parameters():
        assert torch.equal(cached[name].to_local(), parameter.to_local())


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_cached_state_dict"
)
@pytest.mark.world(size=3, needs="device_memory")
def test_a_round_trip_through_the_host_leaves_an_old_state_dict_behind(world):
    cached = {}

    def shard(model, mesh):
        cached.update(fully_shard(model, mesh=mesh).state_dict())
        model.to(HOST).to(world.device)

    model = train(world, MLP, shard).model

    assert not torch.equal(cached["up.weight"].to_local(), model.up.weight.to_local())


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_dp_state_dict_cpu_offload"
)
@pytest.mark.parametrize(
    "pins", [False, pytest.param(True, marks=pytest.mark.world(needs="pinned_memory"))]
)
@pytest.mark.parametrize(
    "source", ["host", pytest.param("device", marks=pytest.mark.world(needs="device_memory"))]
)
def test_an_offloaded_meta_model_must_be_loaded_from_the_host(world, pins, source):
    original, batch, reference = with_reference(world, MLP())
    mesh = world.mesh()
    with torch.device("meta"):
        model = MLP()
    by_child(offload_policy=CPUOffloadPolicy(pin_memory=pins))(model, mesh)

    for name, whole in original.state_dict().items():
        value = distribute_tensor(
            whole.to(world.device), mesh, model.get_parameter(name).placements
        )
        model.load_state_dict(
            {name: value.to(HOST) if source == "host" else value}, assign=True, strict=False
        )

    if source == "device":
        with pytest.raises(RuntimeError, match=r"non-CPU device: \[\('up.weight'"):
            model(batch)
    else:
        model.loss(batch).backward()
        assert_gradients_match(model, reference)
        assert {value.device for value in model.state_dict().values()} == {HOST}


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiThread::test_rank0_offload_full_state_dict"
)
@pytest.mark.world(size=3, needs="coalesced_gather")
def test_rank_zero_can_gather_a_full_state_dict(world):
    model = Transformer()
    expected = copy.deepcopy(model.state_dict())
    shard_blocks(model, world.mesh())

    by_hand = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
    by_torch = get_model_state_dict(
        model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )

    assert list(by_hand) == list(expected)
    torch.testing.assert_close(by_hand, dict(expected), rtol=0, atol=0)
    torch.testing.assert_close(by_torch, by_hand if world.rank == 0 else {}, rtol=0, atol=0)


def stepped(world, mesh):
    """A sharded model and its host copy, after one step of Adam with uneven and empty shards."""
    model, batch, reference = with_reference(world, MLP(5, 7, 2))
    fully_shard(model, mesh=mesh).loss(batch).backward()
    optimizers = [torch.optim.Adam(m.parameters(), lr=1e-2, eps=1e-2) for m in (model, reference)]
    for optimizer in optimizers:
        optimizer.step()
    return model, reference, *optimizers


@pytest.mark.world(size=[3, 4], needs="coalesced_gather")
def test_padding_shows_in_no_parameter_gradient_norm_or_optimizer_state(world):
    model, reference, optimizer, host_optimizer = stepped(world, world.mesh())

    gathered = get_optimizer_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True)
    )

    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert sum(world.exchange(ours.to_local().numel())) == theirs.numel() == ours.numel()
        assert_matches(model.state_dict()[name].full_tensor(), theirs, name)
        assert_matches(ours.grad.full_tensor(), theirs.grad, name)
        assert_matches(ours.grad.norm().full_tensor(), theirs.grad.norm(), name)
        assert_matches(
            gathered["state"][name]["exp_avg"], host_optimizer.state[theirs]["exp_avg"], name
        )


@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("saving", "loading"), [("fsdp", "hsdp"), ("hsdp", "fsdp"), ("fsdp", "replicated")]
)
def test_a_checkpoint_loads_at_another_number_of_shards(world, world_tmp_path, saving, loading):
    model, reference, optimizer, host_optimizer = stepped(world, mesh_of(world, saving))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=world_tmp_path,
    )
    other = fully_shard(MLP(5, 7, 2), mesh=mesh_of(world, loading))
    other_optimizer = torch.optim.Adam(other.parameters())

    state = dict(zip(("model", "optimizer"), get_state_dict(other, other_optimizer), strict=True))
    dcp.load(state, checkpoint_id=world_tmp_path)
    set_state_dict(
        other, other_optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )

    assert_parameters_match(other, reference)
    for ours, theirs in zip(other.parameters(), reference.parameters(), strict=True):
        assert_matches(
            other_optimizer.state[ours]["exp_avg_sq"], host_optimizer.state[theirs]["exp_avg_sq"]
        )
    batch = model.example()
    assert_matches(other(batch.to(world.device)), reference(batch.double()))


@pytest.mark.world(size=3)
def test_a_checkpoint_loads_into_an_unsharded_model(world, world_tmp_path):
    model, reference, *_ = stepped(world, world.mesh())
    dcp.save(model.state_dict(), checkpoint_id=world_tmp_path)
    plain = nn.Module()
    plain.up, plain.down = nn.Linear(5, 7), nn.Linear(7, 2)

    dcp.load(plain.state_dict(), checkpoint_id=world_tmp_path, no_dist=True)

    assert_parameters_match(plain, reference)


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_dp_state_dict_save_load"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize("width", [3, 4])
def test_saving_and_loading_while_only_the_root_is_gathered(world, layout, width):
    build = partial(Stack, width, 2 * width, 1)
    model = shard_blocks(build(), mesh_of(world, layout))
    model(model.example().to(world.device))
    assert is_sharded(model.blocks) and not is_sharded(model.stem)

    check_save_and_load(world, model, build, width == 4)


@pytest.mark.covers(
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_dp_tp_state_dict_save_load",
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_hsdp_tp_state_dict_save_load",
)
@pytest.mark.world(size=8, needs="coalesced_gather")
@pytest.mark.parametrize("replicas", [1, 2], ids=["fsdp", "hsdp"])
@pytest.mark.parametrize("width", [8, 10])
def test_saving_and_loading_where_every_mesh_dimension_splits(world, replicas, width):
    build = partial(MLP, width, 4 * width)
    model, mesh = build(), world.mesh(replicate=replicas, shard=-1, tp=2)
    split_layers(model, mesh["tp"])
    fully_shard(model, mesh=mesh["replicate", "shard"] if replicas > 1 else mesh["shard"])

    check_save_and_load(world, model, build, width % mesh["shard"].size() == 0)
