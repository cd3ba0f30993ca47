"""Parameters that are already DTensors on the whole mesh: `dp_mesh_dims`."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from shardcheck import assert_matches
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.parallel import dimension_left_whole
from shardcheck_suites.support.releases import feature
from shardcheck_suites.support.training import (
    train,
    units,
)

pytestmark = [feature("DataParallelMeshDims"), pytest.mark.world(size=4)]
Wide = partial(MLP, 8, 12)
SPLIT_DIMENSION = {"up.weight": 0, "down.weight": 1}


def distribute(model, mesh):
    for name, parameter in list(model.named_parameters()):
        split = Shard(SPLIT_DIMENSION[name]) if name in SPLIT_DIMENSION else Replicate()
        placements = [split if dim == "tp" else Replicate() for dim in mesh.mesh_dim_names]
        owner, _, attribute = name.rpartition(".")
        distributed = distribute_tensor(parameter.detach().to(mesh.device_type), mesh, placements)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(distributed))
    return model


def dims(**names):
    return fsdp.DataParallelMeshDims(**names)


def spmd_loss(mesh):
    placements = [Replicate() if dim == "tp" else Shard(0) for dim in mesh.mesh_dim_names]

    def loss(model, batch):
        if not units(model):
            return model.loss(batch)
        output = model(DTensor.from_local(batch, mesh, placements))
        return (output.redistribute(placements=placements).to_local() - 1).square().mean()

    return loss


LAYOUTS = {
    "shard": ({"s": 4}, {"shard": "s"}),
    "replicate": ({"r": 4}, {"replicate": "r"}),
    "hybrid": ({"r": 2, "s": 2}, {"shard": "s", "replicate": "r"}),
    "two_shard_dims": ({"s": 2, "t": 2}, {"shard": ("s", "t")}),
    "two_shard_dims_and_replicas": (
        {"r": 1, "s": 2, "t": 2},
        {"shard": ("s", "t"), "replicate": "r"},
    ),
    "two_shard_dims_and_tp": ({"s": 1, "t": 2, "tp": 2}, {"shard": ("s", "t")}),
    "shard_and_tp": ({"s": 2, "tp": 2}, {"shard": "s"}),
    "hybrid_and_tp": ({"r": 1, "s": 2, "tp": 2}, {"shard": "s", "replicate": "r"}),
    "two_replicate_dims": ({"q": 1, "r": 2, "s": 2}, {"shard": "s", "replicate": ("q", "r")}),
}


@pytest.mark.covers("test_fully_shard_dtensor.py::TestFullyShardDTensor::test_dtensor_train_parity")
@pytest.mark.world(needs="coalesced_gather")
@pytest.mark.parametrize(
    ("layout", "reshard"),
    [*((layout, True) for layout in LAYOUTS), ("shard", False), ("shard_and_tp", False)],
)
def test_training_on_a_mesh_with_named_data_parallel_dimensions(world, layout, reshard):
    sizes, names = LAYOUTS[layout]
    mesh, tp = world.mesh(**sizes), sizes.get("tp", 1)

    def shard(model, _):
        choose = dimension_left_whole if tp > 1 else None
        options = {"reshard_after_forward": reshard, "shard_placement_fn": choose}
        fully_shard(distribute(model, mesh), mesh=mesh, dp_mesh_dims=dims(**names), **options)

    # DTensor takes seconds to plan Adam's ops on each new mesh, so only two cases use it.
    adam = {} if reshard else {"optimizer": partial(torch.optim.Adam, lr=0.01, foreach=False)}
    train(world, Wide, shard, spmd_loss(mesh), tp=tp, steps=2, **adam)


@pytest.mark.covers("test_fully_shard_dtensor.py::TestFullyShardDTensor::test_dtensor_train_parity")
def test_replicating_through_the_fsdp_machinery(world):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    mesh = world.mesh(r=4)

    def shard(model, _):
        replicate(distribute(model, mesh), mesh=mesh, dp_mesh_dims=dims(replicate="r"))

    train(world, Wide, shard, spmd_loss(mesh), steps=2)


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_sharded_param_correctness_1d"
)
def test_replicated_parameters_become_shards_on_the_same_mesh(world):
    mesh = world.mesh(s=4)

    model = fully_shard(distribute(Wide(), mesh), mesh=mesh, dp_mesh_dims=dims(shard="s"))

    assert {(p.device_mesh, p.placements) for p in model.parameters()} == {(mesh, (Shard(0),))}


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_fsdp_tp_dtensor_sharded_params"
)
@pytest.mark.parametrize("avoids_tp", [True, False])
def test_tensor_parallel_placements_are_kept(world, avoids_tp):
    model, mesh = Wide(), world.mesh(s=2, tp=2)
    whole = model.up.weight.detach().clone()
    choose = dimension_left_whole if avoids_tp else None

    fully_shard(
        distribute(model, mesh), mesh=mesh, dp_mesh_dims=dims(shard="s"), shard_placement_fn=choose
    )

    first = Shard(1) if avoids_tp else internals.StridedShard(0, split_factor=2)
    bias = (Shard(0), Replicate())
    assert [p.placements for p in model.parameters()] == [
        (first, Shard(0)),
        bias,
        (Shard(0), Shard(1)),
        bias,
    ]
    assert {parameter.device_mesh for parameter in model.parameters()} == {mesh}
    assert_matches(model.up.weight, whole, exact=True)


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_reduce_scatter_unused_dtensor_param"
)
@feature("set_reduce_scatter_unused_params")
def test_an_unused_dtensor_parameter_gets_zeros(world):
    class Experts(nn.Module):
        def forward(self):
            return self.used.to_local().sum()

    model, mesh = Experts(), world.mesh(dp=2, ep=2)
    for name in ("used", "unused"):
        whole = torch.randn(8, 4, device=world.device)
        setattr(model, name, nn.Parameter(distribute_tensor(whole, mesh["ep"], [Shard(0)])))
    fully_shard(model, mesh=mesh["dp"]).set_reduce_scatter_unused_params(True)

    model().backward()

    assert_matches(model.used.grad, torch.ones(8, 4))
    assert isinstance(model.unused.grad, DTensor)
    assert_matches(model.unused.grad, torch.zeros(8, 4))


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_non_replicate_dp_placement"
)
@pytest.mark.parametrize("role", ["shard", "replicate"])
def test_a_parameter_already_split_on_a_data_parallel_dimension_is_refused(world, role):
    mesh = world.mesh(tp=4)

    with pytest.raises(ValueError, match=rf"Expected Replicate\(\) on DP {role} dim 'tp'"):
        fully_shard(distribute(Wide(), mesh), mesh=mesh, dp_mesh_dims=dims(**{role: "tp"}))


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_invalid_dim_names"
)
@pytest.mark.parametrize("role", ["shard", "replicate"])
def test_an_unknown_dimension_name_is_refused(world, role):
    mesh = world.mesh(s=4)

    with pytest.raises(ValueError, match="'other' not found"):
        fully_shard(distribute(Wide(), mesh), mesh=mesh, dp_mesh_dims=dims(**{role: "other"}))


def test_a_mesh_without_names_is_refused(world):
    mesh = torch.distributed.init_device_mesh(world.device.type, (4,))

    with pytest.raises(ValueError, match="must have mesh_dim_names"):
        fully_shard(Wide(), mesh=mesh, dp_mesh_dims=dims(shard="s"))


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_mesh_mismatch"
)
def test_parameters_on_another_mesh_object_are_refused(world):
    with pytest.raises(ValueError, match="same mesh"):
        fully_shard(
            distribute(Wide(), world.mesh(s=4)), mesh=world.mesh(s=4), dp_mesh_dims=dims(shard="s")
        )


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_at_least_one_required"
)
def test_mesh_dims_must_name_something(world):
    with pytest.raises(ValueError, match="At least one of shard or replicate"):
        dims()


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_spmd_mesh_non_dtensor_params"
)
def test_plain_parameters_are_refused(world):
    with pytest.raises(ValueError, match="must be DTensors"):
        fully_shard(Wide(), mesh=world.mesh(s=4), dp_mesh_dims=dims(shard="s"))


@pytest.mark.covers(
    "test_fully_shard_dtensor.py::TestFullyShardDTensor::test_validation_reshard_after_forward_int_spmd"
)
def test_resharding_to_fewer_ranks_is_refused(world):
    mesh = world.mesh(s=4)

    with pytest.raises(NotImplementedError, match="reshard_after_forward as int"):
        fully_shard(
            distribute(Wide(), mesh),
            mesh=mesh,
            dp_mesh_dims=dims(shard="s"),
            reshard_after_forward=2,
        )
