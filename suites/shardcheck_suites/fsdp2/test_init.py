"""What `fully_shard` takes over, what it makes of it, and what it refuses."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from shardcheck import assert_gradients_match, assert_matches, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import HOST, MLP, Model, Stack, Transformer
from shardcheck_suites.support.parallel import dimension_left_whole, split_layers
from shardcheck_suites.support.releases import feature, since
from shardcheck_suites.support.training import (
    BF16,
    as_one,
    assert_parameters_match,
    by_block,
    hybrid,
    is_sharded,
    largest_dimension,
    shard_blocks,
    step,
    train,
    with_reference,
)

EVEN = partial(MLP, 4, 6)
ELEMENTS = 2 * 4 * 6 + 4 + 6  # In one of those.


def gathered_by(world, module):
    """The number of elements in the one all-gather of this unit."""
    with record_collectives() as trace:
        module.unshard()
    [call] = trace
    return call.shapes[0][0] * world.size


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardDeviceTensor::test_move_states_to_device_tensor"
)
@pytest.mark.world(needs="device_memory")
def test_parameters_and_buffers_move_to_the_device(world):
    model = fully_shard(MLP(buffer=True))

    assert model.up.weight.device_mesh.device_type == world.device.type
    assert {tensor.device for tensor in (*model.parameters(), model.shift)} == {world.device}


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardDeviceTensor::test_move_states_to_device_ignored_param_device"
)
@pytest.mark.world(needs="device_memory")
def test_ignored_parameters_stay_on_the_host_until_moved(world):
    model = MLP()
    fully_shard(model, mesh=world.mesh(), ignored_params=set(model.down.parameters()))

    assert (model.up.weight.device, model.down.weight.device) == (world.device, HOST)
    assert model.to(world.device).down.weight.device == world.device


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardDeviceDTensor::test_move_states_to_device_dtensor_valid"
)
@pytest.mark.world(size=4, needs="device_memory")
def test_a_buffer_follows_tensor_parallel_parameters_to_the_device(world):
    model, mesh = EVEN(buffer=True), world.mesh(dp=2, tp=2)
    split_layers(model, mesh["tp"])
    assert model.shift.device == HOST

    fully_shard(model, mesh=mesh["dp"])

    tensors = [model.shift, *model.parameters(), *(p.to_local() for p in model.parameters())]
    assert {tensor.device for tensor in tensors} == {world.device}


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardDeviceDTensor::test_move_states_to_device_dtensor_invalid"
)
@pytest.mark.world(needs="device_memory")
def test_dtensors_on_a_host_mesh_are_refused(world):
    model = EVEN()
    split_layers(model, DeviceMesh.from_group(dist.new_group(backend="gloo"), HOST.type))

    with pytest.raises(
        ValueError, match=f"got {HOST.type} for DTensor and {world.device.type} for FSDP"
    ):
        fully_shard(model, mesh=world.mesh())


def test_without_a_mesh_all_ranks_shard(world):
    if torch.accelerator.current_accelerator() not in (None, torch.device(world.device.type)):
        pytest.skip("the default mesh is on the accelerator that torch was built for")

    model = train(world, MLP, lambda model, _: fully_shard(model), steps=1).model

    assert model.up.weight.device_mesh.mesh.tolist() == list(range(world.size))


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardContainerSubclasses::test_moduledict_subclass_with_forward",
    "test_fully_shard_init.py::TestFullyShardContainerSubclasses::test_modulelist_subclass_with_forward",
)
@since("2.12", "support for containers that define forward")
@pytest.mark.parametrize("container", [nn.ModuleList, nn.ModuleDict])
def test_a_container_with_a_forward_is_a_unit(world, container):
    class Layers(container, Model):
        def __init__(self):
            super().__init__([MLP()] if container is nn.ModuleList else {"0": MLP()})

        def forward(self, x):
            return self.get_submodule("0")(x)

    train(world, Layers, as_one(), steps=1)


@pytest.mark.covers(
    "test_fully_shard_state.py::TestFullyShardState::test_fully_shard_unsupported_module_cls"
)
@pytest.mark.parametrize("container", [nn.ModuleList, nn.ModuleDict])
def test_a_container_without_a_forward_is_refused(world, container):
    with pytest.raises(
        ValueError, match="does not support containers that do not implement forward"
    ):
        fully_shard(container(), mesh=world.mesh())


@pytest.mark.covers("test_fully_shard_init.py::TestFullyShardMeshArg::test_invalid_mesh_ndim")
def test_a_mesh_of_three_dimensions_is_refused(world):
    with pytest.raises(ValueError, match="expects a 1D or 2D DeviceMesh"):
        fully_shard(MLP(), mesh=world.mesh(a=-1, b=1, c=1))


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMeshArg::test_2d_mesh_without_mesh_dim_names"
)
def test_a_mesh_of_two_dimensions_needs_names(world):
    with pytest.raises(AssertionError, match="mesh_dim_names"):
        fully_shard(MLP(), mesh=init_device_mesh(world.device.type, (1, world.size)))


@pytest.mark.world(size=4)
@pytest.mark.parametrize("value", [0, -2, 3, 8, "yes", 2.0])
def test_reshard_after_forward_is_a_bool_or_a_factor_of_the_shard_size(world, value):
    message = "should be a factor of 4" if isinstance(value, int) else "should be a bool or an int"

    with pytest.raises(ValueError, match=message):
        fully_shard(MLP(), mesh=world.mesh(), reshard_after_forward=value)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_modules_single",
    "test_fully_shard_init.py::TestFullyShardParamModuleInfos::test_get_param_module_infos_list_of_mlps",
)
def test_a_unit_gathers_all_of_its_parameters_at_once(world):
    model = fully_shard(EVEN(), mesh=world.mesh())

    assert gathered_by(world, model) == ELEMENTS
    assert not is_sharded(model)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_modules_nested",
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_states_nested_fully_shard",
)
def test_a_parent_leaves_a_sharded_child_alone(world):
    model, mesh = nn.Sequential(EVEN(buffer=True), EVEN(buffer=True)), world.mesh()
    fully_shard(model[0], mesh=mesh)
    model[0].shift = kept = torch.ones(4)
    fully_shard(model, mesh=mesh)

    assert gathered_by(world, model) == ELEMENTS
    assert is_sharded(model[0]) and not is_sharded(model[1])
    assert model[0].shift is kept and (kept.device, model[1].shift.device) == (HOST, world.device)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_modules_nested_fully_shard_and_replicate"
)
def test_a_parent_leaves_a_replicated_child_alone(world):
    model, mesh = nn.Sequential(EVEN(), EVEN(), EVEN()).to(world.device), world.mesh()
    replicate(model[0])
    fully_shard(model[2], mesh=mesh)

    fully_shard(model, mesh=mesh)

    assert [is_sharded(child) for child in model] == [False, True, True]
    assert gathered_by(world, model) == ELEMENTS


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_modules_duplicate",
    "test_fully_shard_init.py::TestFullyShardParamModuleInfos::test_get_param_module_infos_duplicates",
)
def test_a_module_that_appears_twice_is_gathered_once(world):
    twice = EVEN()
    model = fully_shard(nn.Sequential(twice, twice), mesh=world.mesh())

    assert gathered_by(world, model) == ELEMENTS
    assert not is_sharded(model[1])

    sharing = nn.Sequential(EVEN(), EVEN())
    sharing[1].up = sharing[0].up
    assert gathered_by(world, fully_shard(sharing, mesh=world.mesh())) == 2 * ELEMENTS - 4 * 6 - 6


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_modules_list_of_mlps",
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_states_list_of_mlps",
    "test_fully_shard_init.py::TestFullyShardParamModuleInfos::test_get_param_module_infos_list_of_mlps",
)
@pytest.mark.parametrize("members", [(0, 1, 2), (1, 3)], ids=["adjacent", "apart"])
def test_a_list_takes_exactly_its_members(world, members):
    model = nn.Sequential(*(EVEN(buffer=True) for _ in range(5)))
    reference = copy.deepcopy(model)

    fully_shard([model[index] for index in members], mesh=world.mesh())

    for index, child in enumerate(model):
        assert is_sharded(child) == isinstance(child, FSDPModule) == (index in members)
        assert child.shift.device == (world.device if index in members else HOST)
    assert gathered_by(world, model[members[0]]) == len(members) * ELEMENTS
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardManagedModulesAndStates::test_managed_states_shared_params_and_buffers",
    "test_fully_shard_init.py::TestFullyShardParamModuleInfos::test_get_param_module_infos_shared_params",
)
def test_tied_parameters_and_buffers_are_managed_once_and_stay_tied(world):
    model = nn.Sequential(*(EVEN(buffer=True) for _ in range(3)))
    model[1].up.weight = model[2].up.weight = model[0].up.weight
    model[1].shift = model[0].shift
    fully_shard(model, mesh=world.mesh())
    assert model[0].up.weight is model[1].up.weight is model[2].up.weight

    assert gathered_by(world, model) == 3 * ELEMENTS - 2 * 24
    assert model[0].up.weight is model[1].up.weight is model[2].up.weight
    assert model[0].shift is model[1].shift and model[0].shift.device == world.device


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardedParameterTensor::test_shard_tensor_parameters"
)
@pytest.mark.smoke
@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize("shares", [False, True], ids=["distinct", "shared"])
def test_each_parameter_becomes_its_chunk_as_a_dtensor(world, shares):
    model, mesh = Stack(3, 9), world.mesh()
    if shares:
        model.blocks[1].up = model.blocks[0].up
    reference = copy.deepcopy(model)

    assert fully_shard(model, mesh=mesh) is model

    for ours, whole in zip(model.parameters(), reference.parameters(), strict=True):
        assert isinstance(ours, DTensor) and isinstance(ours, nn.Parameter)
        assert (ours.device_mesh, ours.placements) == (mesh, (Shard(0),))
        assert (ours.shape, ours.stride()) == (whole.shape, whole.stride())
        chunk = [*whole.chunk(world.size), *[whole[:0]] * world.size][world.rank]
        assert torch.equal(ours.to_local().cpu(), chunk)


@pytest.mark.world(size=4)
def test_hybrid_parameters_are_replicated_and_then_sharded(world):
    model = fully_shard(MLP(), mesh=hybrid(world))

    assert {parameter.placements for parameter in model.parameters()} == {(Replicate(), Shard(0))}


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardedParameterTensor::test_raise_scalar_parameter"
)
def test_a_scalar_parameter_is_refused_by_name(world):
    model = MLP()
    model.temperature = nn.Parameter(torch.tensor(1.0))

    with pytest.raises(ValueError, match="Change temperature to a 1D tensor with numel equal to 1"):
        fully_shard(model, mesh=world.mesh())


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardedParameterTensor::test_raise_noncontiguous_parameter"
)
def test_a_parameter_that_is_not_contiguous_is_refused(world):
    model = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)

    with pytest.raises(NotImplementedError, match="non-contiguous parameters"):
        fully_shard(model, mesh=world.mesh())


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardedParameterDTensor::test_shard_dtensor_parameters"
)
@pytest.mark.world(size=4)
def test_tensor_parallel_parameters_gain_a_mesh_dimension(world):
    model, mesh = MLP(9, 27), world.mesh(dp=2, tp=2)
    reference = copy.deepcopy(model)
    split_layers(model, mesh["tp"])

    fully_shard(model, mesh=mesh["dp"])

    columns = (internals.StridedShard(0, split_factor=2), Shard(0))
    placements = [columns, columns, (Shard(0), Shard(1)), (Shard(0), Replicate())]
    assert [parameter.placements for parameter in model.parameters()] == placements
    for ours, whole in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.device_mesh, ours.stride()) == (mesh, whole.stride())
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardLazyInit::test_fully_shard_is_root",
    "test_fully_shard_init.py::TestFullyShardLazyInit::test_fully_shard_module_and_param_fqns",
)
def test_the_first_forward_finds_the_root_and_names_its_units(world):
    model, mesh = nn.Sequential(MLP(), MLP()), world.mesh()
    for module in (model[0].up, model[0].down, model):
        fully_shard(module, mesh=mesh)

    with record_collectives() as trace:
        model(torch.ones(1, 5, device=world.device))

    assert trace.units == ["root", "0.up", "0.down"]
    assert is_sharded(model[0]) and not is_sharded(model[1])  # Only the root stays gathered.
    assert internals.roots_among(model) == [
        (model, True),
        *((c, False) for c in model[0].children()),
    ]
    assert internals.parameter_names(model[0].down) == ["0.down.weight", "0.down.bias"]
    assert internals.parameter_names(model) == [name for name, _ in model[1].named_parameters("1")]
    with torch.device("meta"):
        unfinished = nn.Sequential(MLP(), MLP(bias=False))
    for module in (unfinished[0], unfinished):
        fully_shard(module, mesh=mesh)
    with pytest.raises(RuntimeError, match=r"\['1.up.weight', '1.down.weight'\]"):
        unfinished(torch.ones(1, 5, device=world.device))


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardLazyInit::test_fully_shard_double_lazy_init"
)
def test_running_a_child_before_its_root_is_refused(world):
    model = shard_blocks(Stack(), world.mesh())
    step(world, model.blocks[1])

    with pytest.raises(
        RuntimeError, match=r"(?s)initialized for blocks\.1.*through the root module first"
    ):
        step(world, model)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardLazyInit::test_fully_shard_multi_module_root"
)
def test_a_list_cannot_be_the_root(world):
    model = MLP()
    fully_shard([model.up, model.down], mesh=world.mesh())

    with pytest.raises(RuntimeError, match="requires a single root module"):
        step(world, model)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardProcessGroupInit::test_1d_process_group_init"
)
@pytest.mark.world(size=4)
def test_a_mesh_made_from_a_group_works_like_a_slice(world):
    sliced = world.mesh(dp=2, tp=2)["dp"]
    made = DeviceMesh.from_group(sliced.get_group(), world.device.type)
    assert (made.mesh.tolist(), made.get_coordinate()) == (
        sliced.mesh.tolist(),
        sliced.get_coordinate(),
    )
    assert made.get_group() is sliced.get_group()

    train(world, Stack, by_block(made), tp=2, steps=2)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardProcessGroupInit::test_2d_process_group_init"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    "separates", [False, pytest.param(True, marks=feature("set_separate_reduce_scatter_group"))]
)
def test_a_hybrid_mesh_made_from_groups(world, separates):
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    within, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    names, usual = ("replicate", "shard"), hybrid(world)
    made = DeviceMesh.from_group(
        [across, within], world.device.type, usual.mesh, mesh_dim_names=names
    )
    assert made.get_coordinate() == usual.get_coordinate()
    for name in names:
        assert made[name] == usual[name]
        ours, theirs = (
            dist.get_process_group_ranks(mesh[name].get_group()) for mesh in (made, usual)
        )
        assert ours == theirs

    def shard(model, _):
        shard_blocks(model, made)
        if separates:
            model.set_separate_reduce_scatter_group()

    trace = train(world, Stack, shard, steps=2).traces[-1]

    [group] = {call.group for call in trace.of("reduce_scatter")}
    assert (group != within.group_name) == separates


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardHSDPBroadcast::test_hsdp_broadcast_across_replicas"
)
@pytest.mark.world(size=4)
def test_replicas_can_be_made_equal_by_broadcasting_their_shards(world):
    model, batch, reference = with_reference(world, Stack(buffer=True))
    mesh = hybrid(world)
    shard_blocks(model, mesh)

    with torch.no_grad():
        for tensor in (*(p.to_local() for p in model.parameters()), *model.buffers()):
            tensor.add_(mesh.get_local_rank("replicate"))
            dist.broadcast(tensor, group_src=0, group=mesh.get_group("replicate"))

    model.loss(batch).backward()
    assert_gradients_match(model, reference)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_init_1d_transformer_shard_largest_dim",
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_init_1d_transformer_shard_dim_neg1",
)
@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize(
    ("choose", "dims"),
    [(largest_dimension, (0, 1)), (lambda _: Shard(-1), (1, 1)), (lambda _: None, (0, 0))],
    ids=["largest", "last", "default"],
)
def test_a_placement_function_chooses_the_dimension(world, choose, dims):
    model = Transformer()
    reference = copy.deepcopy(model)

    shard_blocks(model, world.mesh(), shard_placement_fn=choose)

    feed = model.blocks[0].feed
    assert [feed.up.weight.placements, feed.down.weight.placements] == [(Shard(d),) for d in dims]
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_init_2d_transformer_shard_diff_dim"
)
@pytest.mark.world(size=4)
def test_fsdp_can_split_the_dimension_that_tensor_parallelism_left(world):
    def shard(model, _):
        mesh = world.mesh(dp=2, tp=2)
        split_layers(model, mesh["tp"])
        shard_blocks(model, mesh["dp"], shard_placement_fn=dimension_left_whole)

    model = train(world, partial(Transformer, depth=1), shard, tp=2, steps=1).model

    for name, parameter in model.blocks.named_parameters():
        if parameter.ndim == 2:
            assert set(parameter.placements) == {Shard(0), Shard(1)}, name
    assert all(any(p.is_shard() for p in each.placements) for each in model.parameters())


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_init_1d_uneven_shard_largest_dim"
)
def test_an_uneven_split_of_columns_is_refused(world):
    with pytest.raises(NotImplementedError, match="uneven sharding on dim 1"):
        fully_shard(MLP(16, 17, 8), mesh=world.mesh(), shard_placement_fn=largest_dimension)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_invalid_shard_dim"
)
def test_a_dimension_that_the_parameter_lacks_is_refused(world):
    with pytest.raises(AssertionError, match="Shard dim 1 is invalid for 1D tensor"):
        fully_shard(EVEN(), mesh=world.mesh(), shard_placement_fn=lambda _: Shard(1))


@feature("ShardPlacementResult")
def test_a_placement_that_is_not_a_shard_is_refused(world):
    with pytest.raises(ValueError, match="Invalid shard_placement_fn result"):
        fully_shard(EVEN(), mesh=world.mesh(), shard_placement_fn=lambda _: Replicate())


@pytest.mark.covers("test_fully_shard_init.py::TestFullyShardOldImport::test_old_import_training")
@pytest.mark.world(needs="bf16")
def test_the_old_import_path_trains(world):
    from torch.distributed._composable import fsdp as old

    def shard(model, mesh):
        for module in (model.up, model.down, model):
            old.fully_shard(module, mesh=mesh, mp_policy=old.MixedPrecisionPolicy(torch.bfloat16))

    model = train(world, MLP, shard, steps=1).model

    assert all(isinstance(module, old.FSDPModule) for module in model.modules())


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMixedDtypeParam::test_mixed_dtypes_no_grad_param"
)
@pytest.mark.world(needs="float8")
def test_a_frozen_float8_parameter_beside_a_trainable_one(world):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(
                torch.randn(5, 4).to(torch.float8_e4m3fn), requires_grad=False
            )
            self.scale = nn.Parameter(torch.randn(5))

        def forward(self, seen):
            seen.put = self.codes.float().cpu()

    model, seen = Quantised(), nn.Module()
    codes = model.codes.float()

    assert fully_shard(model, mesh=world.mesh())(seen) is None
    assert torch.equal(seen.put, codes)


@pytest.mark.world(min_size=2)
@pytest.mark.covers("test_fully_shard_init.py::TestFullyShardNonFloatParam::test_non_float_param")
@since("2.12", "support for integer parameters")
@pytest.mark.parametrize("names", ["uint8", "int64", "uint8_int8_int16_int32_int64"])
@pytest.mark.parametrize("frozen_floats", [0, 8], ids=["alone", "with_frozen_float"])
@pytest.mark.parametrize(
    ("policy", "float_bytes"),
    [(MixedPrecisionPolicy(), 4), pytest.param(BF16, 2, marks=pytest.mark.world(needs="bf16"))],
    ids=["float32", "bfloat16"],
)
def test_integer_parameters_travel_as_bytes_and_uncast(
    world, names, frozen_floats, policy, float_bytes
):
    dtypes = [getattr(torch, name) for name in names.split("_")]

    class Coded(MLP):
        def __init__(self):
            super().__init__(4, 6)
            tensors = [torch.randint(100, (4,), dtype=dtype) for dtype in dtypes]
            tensors += [torch.randn(frozen_floats)] if frozen_floats else []
            self.codes = nn.ParameterList(nn.Parameter(t, requires_grad=False) for t in tensors)

        def forward(self, x):
            assert [code.dtype for code in self.codes][: len(dtypes)] == dtypes
            return super().forward(x + sum(code[:4].to(x.dtype) for code in self.codes) / 200)

    trace = train(world, Coded, as_one(mp_policy=policy), steps=1).traces[0]

    [gather], [reduce] = trace.of("all_gather"), trace.of("reduce_scatter")
    size = (ELEMENTS + frozen_floats) * float_bytes + sum(4 * dtype.itemsize for dtype in dtypes)
    assert (gather.dtype, gather.shapes, reduce.shapes) == ("uint8", [[size // 2]], [[ELEMENTS]])


@pytest.mark.world(needs="bf16")
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_trainable_parameters_of_one_unit_share_a_dtype(world, frozen):
    model = MLP()
    model.scale = nn.Parameter(torch.ones(3, dtype=torch.bfloat16), requires_grad=not frozen)
    fully_shard(model, mesh=world.mesh())

    if frozen:
        step(world, model)
        assert_matches(model.scale, torch.ones(3), exact=True)
    else:
        with pytest.raises(AssertionError, match="uniform original parameter dtype"):
            step(world, model)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardShardPlacementFn::test_init_2d_transformer_shard_diff_dim"
)
@pytest.mark.world(size=4)
def test_a_placement_function_splits_a_sequence_parallel_norm(world):
    model, mesh = Transformer(depth=1), world.mesh(dp=2, tp=2)
    nn.init.normal_(model.norm.weight)
    reference = copy.deepcopy(model)
    split_layers(model, mesh["tp"])
    parallelize_module(model.norm, mesh["tp"], SequenceParallel())

    shard_blocks(model, mesh["dp"], shard_placement_fn=dimension_left_whole)

    assert model.norm.weight.placements == (Shard(0), Replicate())
    assert_parameters_match(model, reference, exact=True)
