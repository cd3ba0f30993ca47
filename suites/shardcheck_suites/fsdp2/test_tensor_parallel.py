"""FSDP2 on one slice of a larger mesh."""

import copy
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.functional import mse_loss

from shardcheck import assert_gradients_match, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Model, Stack
from shardcheck_suites.support.parallel import Mixtures, shard_experts_apart, split_layers
from shardcheck_suites.support.releases import feature, known_bug
from shardcheck_suites.support.training import (
    BF16,
    ShardSGD,
    by_block,
    recompute,
    shard_blocks,
    step,
    train,
)

SWEEP = pytest.mark.parametrize(
    ("width", "reshard", "how"),
    [(3, True, "none"), (5, False, "utils"), (16, True, "utils"), (17, False, "none")],
)
one_by_one = partial(torch.optim.SGD, lr=0.1, foreach=False)  # The root's layer is on another mesh.


def split_and_shard(mesh, dp, reshard, how):
    def shard(model, _):
        recompute(model, how)
        split_layers(model, mesh["tp"])
        shard_blocks(model, mesh[dp], reshard_after_forward=reshard)

    return shard


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardNDTraining::test_2d_mlp_with_nd_mesh"
)
@pytest.mark.world(size=4)
@SWEEP
def test_fsdp_with_tensor_parallelism(world, width, reshard, how):
    shard = split_and_shard(world.mesh(pp=1, dp=2, tp=2), "dp", reshard, how)

    model = train(
        world,
        partial(Stack, width, 2 * width, 2),
        shard,
        tp=2,
        optimizer=one_by_one if width == 3 else ShardSGD,
        steps=2,
    ).model

    assert {p.device_mesh.mesh_dim_names for p in model.blocks.parameters()} == {("dp", "tp")}


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardNDTraining::test_2d_mlp_with_nd_mesh"
)
@pytest.mark.world(size=8, needs="send_recv")
def test_two_pipeline_stages_shard_apart(world):
    mesh = world.mesh(dp=2, pp=2, tp=2)
    replica, index, _ = mesh.get_coordinate()
    stages = nn.Sequential(Stack(5, 10, 1), Stack(5, 10, 1))
    batches, targets = torch.randn(2, 2, 4, 5)  # The same on every rank; each replica takes one.
    reference = copy.deepcopy(stages).double()
    mse_loss(reference(batches.double()), targets.double()).backward()
    model = stages[index].to(world.device)
    split_and_shard(mesh, "dp", True, "none")(model, None)
    stage = PipelineStage(model, index, 2, world.device, group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=mse_loss)

    if index == 0:
        schedule.step(batches[replica].to(world.device))
    else:
        schedule.step(target=targets[replica].to(world.device))

    assert_gradients_match(model, reference[index])


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardHSDP3DTraining::test_3d_mlp_with_nd_mesh",
    "test_fully_shard_state_dict.py::TestFullyShardStateDictMultiProcess::test_hsdp_tp_state_dict_save_load",
)
@pytest.mark.world(size=8)
@pytest.mark.parametrize(
    ("width", "reshard", "how"),
    [(3, True, "utils"), (16, False, "none"), (5, False, "utils"), (17, True, "none")],
)
def test_hybrid_sharding_with_tensor_parallelism(world, width, reshard, how):
    shard = split_and_shard(
        world.mesh(replicate=2, shard=2, tp=2), ("replicate", "shard"), reshard, how
    )

    model = train(world, partial(Stack, width, 2 * width, 1), shard, tp=2, steps=2).model

    assert {p.device_mesh.mesh_dim_names for p in model.blocks.parameters()} == {
        ("replicate", "shard", "tp")
    }


@pytest.mark.world(size=4, needs=["bf16"])
def test_tensor_parallelism_in_bfloat16(world):
    def shard(model, _):
        mesh = world.mesh(dp=2, tp=2)
        split_layers(model, mesh["tp"])
        fully_shard(model, mesh=mesh["dp"], mp_policy=BF16)

    train(world, partial(MLP, 6, 12), shard, tp=2, steps=2)


@pytest.mark.world(size=4, needs="coalesced_gather")
def test_a_partial_gradient_is_summed_over_tensor_parallel_ranks(world):
    class Normed(Model):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(5)
            self.mesh = None

        def forward(self, x):
            if self.mesh is None:
                return self.norm(x)
            return self.norm(x.chunk(2)[self.mesh.get_local_rank()]).full_tensor()

    def shard(model, _):
        mesh = world.mesh(dp=2, tp=2)
        model.mesh = mesh["tp"]
        parallelize_module(model.norm, mesh["tp"], SequenceParallel(sequence_dim=0))
        fully_shard(model, mesh=mesh["dp"])

    model = train(world, Normed, shard, tp=2, steps=2).model

    assert model.norm.weight.grad.placements == (Shard(0), Replicate())


@pytest.mark.world(size=4)
def test_tensor_parallel_parameters_cannot_reshard_to_fewer_ranks(world):
    model, mesh = MLP(4, 8), world.mesh(dp=4, tp=1)
    split_layers(model, mesh["tp"])

    with pytest.raises(NotImplementedError, match="Resharding to smaller mesh"):
        step(world, fully_shard(model, mesh=mesh["dp"], reshard_after_forward=2))


@known_bug("reshard-on-a-slice", raises=pytest.fail.Exception)  # A mismatch, raised on no rank.
@pytest.mark.world(size=8)
def test_resharding_to_fewer_ranks_on_a_slice_of_the_mesh(world):
    shard = by_block(world.mesh(dp=4, other=2)["dp"], reshard_after_forward=2)

    train(world, partial(Stack, depth=1), shard, tp=2, steps=1)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardNDTraining::test_shard_placement_fn_tp_ep"
)
@feature("ShardPlacementResult")
@pytest.mark.world(size=4, needs="coalesced_gather")
@pytest.mark.parametrize(
    ("tp", "replicas", "reshard"),
    [(1, 1, True), (1, 1, False), (1, 1, 2), (1, 2, True), (1, 2, False), (2, 1, True)],
)
def test_experts_are_sharded_on_a_mesh_of_their_own(world, tp, replicas, reshard):
    shard = partial(shard_experts_apart, world, tp=tp, replicas=replicas, reshard=reshard)

    # Expert parallelism has summed over two ranks, and FSDP2 averages over the other two.
    train(
        world,
        Mixtures,
        shard,
        tp=tp,
        divide_by=lambda name: 2 if "experts" in name else 4,
        steps=2,
    )


def order_of_a_step(world, model):
    with record_collectives() as trace:
        step(world, model)
    return "".join(f"{c.op} {c.unit} over {len(c.members)}\n" for c in trace if c.unit)


@feature("ShardPlacementResult")
@pytest.mark.world(size=4, needs="coalesced_gather")
def test_backward_prefetches_both_meshes_by_default(world):
    model = Mixtures(depth=3)
    shard_experts_apart(world, model)

    assert_expected_inline(
        order_of_a_step(world, model),
        """\
all_gather root over 4
all_gather blocks.0 over 4
all_gather blocks.0 over 2
all_gather blocks.1 over 4
all_gather blocks.1 over 2
all_gather blocks.2 over 4
all_gather blocks.2 over 2
all_gather root over 4
all_gather blocks.2 over 2
all_gather blocks.2 over 4
all_gather blocks.1 over 2
all_gather blocks.1 over 4
reduce_scatter blocks.2 over 2
reduce_scatter blocks.2 over 4
all_gather blocks.0 over 2
all_gather blocks.0 over 4
reduce_scatter blocks.1 over 2
reduce_scatter blocks.1 over 4
reduce_scatter blocks.0 over 2
reduce_scatter blocks.0 over 4
reduce_scatter root over 4
""",
    )


@feature("ShardPlacementResult")
@pytest.mark.world(size=4, needs="coalesced_gather")
def test_both_meshes_of_a_unit_are_prefetched(world):
    """Each prefetch skips the middle block, so that it shows in the order."""
    model = Mixtures(depth=3)
    shard_experts_apart(world, model)
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[2]])
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[0]])

    assert_expected_inline(
        order_of_a_step(world, model),
        """\
all_gather root over 4
all_gather blocks.0 over 4
all_gather blocks.0 over 2
all_gather blocks.2 over 4
all_gather blocks.2 over 2
all_gather blocks.1 over 4
all_gather blocks.1 over 2
all_gather root over 4
all_gather blocks.2 over 2
all_gather blocks.2 over 4
all_gather blocks.0 over 2
all_gather blocks.0 over 4
reduce_scatter blocks.2 over 2
reduce_scatter blocks.2 over 4
all_gather blocks.1 over 4
all_gather blocks.1 over 2
reduce_scatter blocks.1 over 2
reduce_scatter blocks.1 over 4
reduce_scatter blocks.0 over 2
reduce_scatter blocks.0 over 4
reduce_scatter root over 4
""",
    )


@feature("ShardPlacementResult")
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    "method", ["set_custom_all_gather", "set_custom_reduce_scatter", "set_all_reduce_hook"]
)
def test_a_unit_on_two_meshes_refuses_custom_collectives(world, method):
    model = Mixtures(depth=1)
    shard_experts_apart(world, model)

    with pytest.raises(ValueError, match=f"{method} is not supported with multiple param groups"):
        getattr(model.blocks[0], method)(print)


@feature("ShardPlacementResult")
def test_parameters_of_one_group_must_share_their_mesh_description(world):
    mesh = world.mesh()

    with pytest.raises(ValueError, match="must use the same FSDPMeshInfo object"):
        fully_shard(
            MLP(), mesh=mesh, shard_placement_fn=lambda _: internals.on_mesh(Shard(0), mesh)
        )


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardNDTraining::test_shard_placement_fn_tp_ep"
)
@feature("ShardPlacementResult")
@pytest.mark.world(size=8, needs="coalesced_gather")
def test_experts_beside_tensor_parallelism_and_replicas(world):
    shard = partial(shard_experts_apart, world, tp=2, replicas=2)

    train(
        world, Mixtures, shard, tp=2, divide_by=lambda name: 4 if "experts" in name else 8, steps=2
    )
