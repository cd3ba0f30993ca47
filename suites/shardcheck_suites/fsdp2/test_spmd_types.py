"""Plain parameters that carry `spmd_types` annotations, from torch 2.14."""

import contextlib
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.releases import since
from shardcheck_suites.support.schedules import tally

pytestmark = [
    pytest.mark.skipif(
        not find_spec("spmd_types"), reason="needs torch 2.14 and the spmd_types package"
    ),
    since("2.14", "support for spmd_types"),
    pytest.mark.world(size=4),
]


@pytest.fixture
def spmd():
    import_module("spmd_types.checker")
    return import_module("spmd_types")


class Scaling(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.seen = {}
        for name in names:
            setattr(self, name, nn.Parameter(torch.ones(4)))

    def forward(self, x):
        get_type = import_module("spmd_types").get_local_type
        self.seen = {name: dict(get_type(parameter)) for name, parameter in self.named_parameters()}
        return [(x * parameter).sum() for parameter in self.parameters()]


def axes(spmd, mesh, **types):
    return {spmd.MeshAxis.of(mesh.get_group(name)): kind for name, kind in types.items()}


def annotated(world, spmd, mesh, **types):
    model = Scaling("weight").to(world.device)
    spmd.assert_type(model.weight, axes(spmd, mesh, **types))
    return model


def shard(model, mesh, **options):
    dims = fsdp.DataParallelMeshDims(
        shard="dp", replicate="rep" if "rep" in mesh.mesh_dim_names else None
    )
    return fully_shard(model, mesh=mesh, dp_mesh_dims=dims, **options)


@pytest.mark.covers(
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_restores_param_spmd_type_for_compute",
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_full_param_annotations_do_not_require_init_compute_mesh",
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_partial_param_annotations_infer_fsdp_axes_at_init",
)
@pytest.mark.parametrize("annotation", ["full", "partial"])
@pytest.mark.parametrize("on_tp", ["I", "R"], ids=["plain", "sequence_parallel"])
def test_annotations_return_in_forward(world, spmd, annotation, on_tp):
    mesh, kind = world.mesh(rep=1, dp=2, tp=2), getattr(spmd, on_tp)
    given = {"dp": spmd.R} if annotation == "full" else {}
    model = annotated(world, spmd, mesh, **given, tp=kind)
    with spmd.set_current_mesh(mesh) if annotation == "partial" else contextlib.nullcontext():
        shard(model, mesh)
    x = torch.full((4,), float(world.rank // 2), device=world.device)

    with spmd.set_current_mesh(mesh), spmd.checker.typecheck():
        spmd.assert_type(x, axes(spmd, mesh, dp=spmd.V, tp=spmd.I if on_tp == "I" else spmd.V))
        [loss] = model(x)
    with record_collectives() as trace:
        loss.backward()

    assert model.seen["weight"] == axes(spmd, mesh, dp=spmd.R, tp=kind)
    assert tally(trace) == {"reduce_scatter": 1, "all_reduce": 1 if on_tp == "I" else 2}
    assert_matches(model.weight.grad, torch.full((4,), 0.5 if on_tp == "I" else 1.0))


@pytest.mark.covers(
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_mixed_dense_sparse_params_use_per_param_restore_meshes"
)
def test_each_parameter_gets_the_annotations_of_its_own_mesh(world, spmd):
    dense, sparse = world.mesh(dp=4), world.mesh(dp=2, ep=2)
    model = Scaling("dense", "experts").to(world.device)
    spmd.assert_type(model.dense, axes(spmd, dense, dp=spmd.R))
    spmd.assert_type(model.experts, axes(spmd, sparse, dp=spmd.R, ep=spmd.S(0)))
    experts = model.experts
    apart = internals.on_named_dimensions(Shard(0), sparse, fsdp.DataParallelMeshDims(shard="dp"))
    shard(
        model, dense, shard_placement_fn=lambda parameter: apart if parameter is experts else None
    )
    model.forward = lambda: {
        name: set(spmd.get_local_type(p)) for name, p in model.named_parameters()
    }

    with spmd.checker.typecheck():
        seen = model()

    assert seen == {
        "dense": set(axes(spmd, dense, dp=0)),
        "experts": set(axes(spmd, sparse, dp=0, ep=0)),
    }


@pytest.mark.covers(
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_spmd_params_require_dp_mesh_dims"
)
def test_annotated_parameters_need_named_dimensions(world, spmd):
    mesh = world.mesh(dp=4)

    with pytest.raises(ValueError, match="dp_mesh_dims"):
        fully_shard(annotated(world, spmd, mesh, dp=spmd.R), mesh=mesh)


@pytest.mark.parametrize(
    ("types", "current", "message"),
    [
        pytest.param(
            {"dp": "R", "tp": "V"},
            "same",
            "V|[Vv]arying",
            id="varying_without_a_dimension",
            marks=pytest.mark.covers(
                "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_local_v_param_requires_partition_spec"
            ),
        ),
        pytest.param(
            {"dp": "I", "tp": "R"},
            "same",
            "Expected spmd.R on FSDP DP axis",
            id="invariant",
            marks=pytest.mark.covers(
                "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_fsdp_dp_axes_must_be_r"
            ),
        ),
        pytest.param(
            {"dp": "R"},
            "same",
            "Missing non-FSDP storage axes",
            id="no_tp",
            marks=pytest.mark.covers(
                "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_partial_param_annotations_missing_non_fsdp_axis_errors"
            ),
        ),
        pytest.param(
            {"tp": "R"},
            "flat",
            "not in that mesh",
            id="not_in_the_current_mesh",
            marks=pytest.mark.covers(
                "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_spmd_restore_mesh_must_contain_annotated_axes"
            ),
        ),
    ],
)
def test_annotations_that_do_not_fit_the_mesh_are_refused(world, spmd, types, current, message):
    mesh = world.mesh(dp=2, tp=2)
    model = annotated(
        world, spmd, mesh, **{name: getattr(spmd, kind) for name, kind in types.items()}
    )

    with (
        spmd.set_current_mesh(mesh if current == "same" else world.mesh(dp=4)),
        pytest.raises(ValueError, match=message),
    ):
        shard(model, mesh)


@pytest.mark.covers(
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_fully_annotated_sparse_param_requires_sparse_storage_mesh",
    "test_fully_shard_spmd_types.py::TestFullyShardSpmdTypes::test_partial_non_storage_annotations_require_current_mesh",
)
@pytest.mark.parametrize("annotation", ["full", "partial"])
def test_an_axis_that_the_storage_mesh_lacks_is_refused(world, spmd, annotation):
    sparse, full = world.mesh(ep=2, edp=2), annotation == "full"
    model = annotated(world, spmd, sparse, **({"edp": spmd.R} if full else {}), ep=spmd.S(0))

    with pytest.raises(ValueError, match="axis" if full else "partial spmd_types annotations"):
        shard(model, world.mesh(dp=2, tp=2))
