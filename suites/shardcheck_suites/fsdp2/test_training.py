"""Sharded training equals unsharded training."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from shardcheck import assert_gradients_match, assert_matches
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Model, Stack, Transformer
from shardcheck_suites.support.releases import since
from shardcheck_suites.support.schedules import tally
from shardcheck_suites.support.training import (
    as_one,
    by_block,
    by_child,
    largest_dimension,
    mesh_of,
    shard_blocks,
    train,
    with_reference,
)

SHAPES = {"uneven": (16, 15, 8), "empty_shards": (7, 15, 1), "padded": (16, 17, 8)}


@pytest.mark.smoke
@pytest.mark.world(size=[1, 2, 3, 4])
@pytest.mark.parametrize("model", [Stack, Transformer], ids=["mlp", "transformer"])
def test_training_matches_an_unsharded_model(world, model):
    train(
        world,
        model,
        by_block(),
        optimizer=partial(torch.optim.AdamW, lr=1e-2, foreach=True),
        round_trip=True,
    )


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_single_group_shard_dim0"
)
@pytest.mark.world(size=[2, 3, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_one_unit_with_padded_and_empty_shards(world, shape):
    train(world, partial(MLP, *SHAPES[shape]), as_one(), round_trip=True)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardWorldSize1::test_train_parity_single_worldsize1",
    "test_fully_shard_comm.py::TestFullyShardReduceOpWorldSize1::test_size1_reduceop",
)
@pytest.mark.world(size=1)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reshard", [True, False])
def test_one_rank_trains_without_a_collective(world, shape, reshard):
    parity = train(world, partial(MLP, *SHAPES[shape]), as_one(reshard_after_forward=reshard))

    assert [tally(trace) for trace in parity.traces] == [{}] * 3


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2, 1, 4, None])
def test_every_way_to_reshard_after_forward(world, reshard):
    train(world, Transformer, by_block(reshard_after_forward=reshard))


@pytest.mark.world(size=4)
@pytest.mark.parametrize("shape", SHAPES)
def test_resharding_to_fewer_ranks_keeps_uneven_parameters(world, shape):
    train(world, partial(MLP, *SHAPES[shape]), by_child(reshard_after_forward=2))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group_unshard_async_op"
)
@pytest.mark.parametrize("reshard", [True, False])
def test_asynchronous_all_gathers(world, reshard):
    def shard(model, mesh):
        internals.gather_asynchronously(shard_blocks(model, mesh, reshard_after_forward=reshard))

    train(world, Transformer, shard)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_single_group_shard_largest_dim"
)
@pytest.mark.world(size=[1, 2, 4])
def test_one_unit_split_on_the_largest_dimension(world):
    train(world, partial(MLP, 32, 16, 8), as_one(shard_placement_fn=largest_dimension))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardShardPlacementFnMultiProcess::test_train_parity_shard_placement_fn_shard_largest_dim"
)
@pytest.mark.world(size=[2, 4])
def test_a_transformer_split_on_the_largest_dimension(world):
    train(world, Transformer, by_block(shard_placement_fn=largest_dimension))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardShardPlacementFnMultiThread::test_shard_placement_fn_contiguous_params_grads"
)
def test_splitting_columns_keeps_everything_contiguous(world):
    model, batch, reference = with_reference(world, MLP(8, 6, 4))
    by_child(shard_placement_fn=lambda p: torch.distributed.tensor.Shard(p.ndim - 1))(
        model, world.mesh()
    )
    seen = []
    model.up.register_forward_pre_hook(lambda module, _: seen.append(module.weight.is_contiguous()))

    model.loss(batch).backward()

    assert seen == [True]
    assert_gradients_match(model, reference)
    for tensor in (t for p in model.parameters() for t in (p, p.grad)):
        assert tensor.is_contiguous() and tensor.to_local().is_contiguous()


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardHSDPTraining::test_train_parity_hsdp"
)
@pytest.mark.smoke
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["hsdp", "replicated"])
@pytest.mark.parametrize("reshard", [True, False])
def test_hybrid_sharding(world, layout, reshard):
    train(world, Stack, by_block(mesh_of(world, layout), reshard_after_forward=reshard))


@pytest.mark.world(size=[2, 3])
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.Adam, lr=1e-2, foreach=False),
        partial(torch.optim.AdamW, lr=1e-2, foreach=True),
        partial(torch.optim.AdamW, lr=1e-2, fused=True),
    ],
    ids=["adam", "foreach_adamw", "fused_adamw"],
)
def test_optimizers_update_the_shards(world, optimizer):
    train(world, partial(MLP, 5, 7, 1), as_one(), optimizer=optimizer)


class Twice(Model):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(5, 7), nn.Linear(7, 3)

    def forward(self, x):
        return self.outer(self.inner(x).tanh() + self.inner(x * 2))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_multi_forward_module"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_a_unit_that_runs_twice(world, reshard):
    def shard(model, mesh):
        fully_shard(model.inner, mesh=mesh, reshard_after_forward=reshard)
        fully_shard(model, mesh=mesh)

    train(world, Twice, shard)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_non_root_forward_backward"
)
def test_a_child_can_train_alone_after_its_root(world):
    def loss(model, numbered):
        step, batch = numbered
        return (model.blocks[0] if step == 2 else model).loss(batch)

    train(world, Stack, by_block(), loss, numbered=True)


def test_units_with_no_root_around_them(world):
    def shard(model, mesh):
        for module in (model.stem, *model.blocks):
            fully_shard(module, mesh=mesh)

    train(world, Stack, shard)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardForwardInputs::test_root_no_forward_inputs"
)
def test_a_root_that_takes_no_arguments(world):
    class Square(Model):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 5) / 5)

        def forward(self):
            return self.weight @ self.weight

    train(world, Square, as_one(), lambda model, batch: (batch @ model()).square().mean())


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardForwardInputs::test_root_move_forward_input_to_device"
)
@pytest.mark.world(needs="device_memory")
def test_the_root_moves_its_arguments_to_the_device(world):
    class Devices(nn.Module):
        def forward(self, one, pair, *, named):
            return [tensor.device for tensor in (one, *pair, named)]

    model = fully_shard(Devices(), mesh=world.mesh())

    devices = model(torch.ones(2), (torch.ones(2), torch.ones(2)), named=torch.ones(2))

    assert devices == [world.device] * 4


@pytest.mark.world(needs="device_memory")
def test_only_the_root_moves_arguments(world):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.Identity()

        def forward(self, *, x):
            return x.device, self.child(torch.ones(1)).device

    model = Parent()
    by_child()(model, world.mesh())

    assert [model(x=torch.ones(1)) for _ in range(2)] == [(world.device, torch.ones(1).device)] * 2


class Encoder(Model):
    def __init__(self):
        super().__init__()
        self.patches, self.head = Patches(), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.patches.encode(x.view(-1, 1, 5), scale=2))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(1, 3, kernel_size=3, stride=2)

    def encode(self, x, scale):
        return self.convolution(x).flatten(1) * scale


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardCustomForwardMethod::test_register_fsdp_forward_method"
)
def test_a_registered_method_gathers_as_forward_does(world):
    def shard(model, mesh):
        by_child()(model, mesh)
        register_fsdp_forward_method(model.patches, "encode")

    train(world, Encoder, shard)


def test_registering_ignores_a_plain_module_and_refuses_a_missing_method(world):
    module = Patches()
    register_fsdp_forward_method(module, "encode")
    assert "encode" not in vars(module)

    with pytest.raises(ValueError, match="does not have a method decode"):
        register_fsdp_forward_method(fully_shard(module, mesh=world.mesh()), "decode")


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardCastAfterInit::test_to_float64_after_init"
)
@pytest.mark.world(needs="float64")
@pytest.mark.parametrize("swaps", [True, False], ids=["swapped", "assigned"])
def test_converting_to_float64_after_sharding(world, swaps):
    torch.__future__.set_swap_module_params_on_conversion(swaps)

    def shard(model, mesh):
        by_child()(model, mesh)
        model.to(torch.float64)

    adam = partial(torch.optim.Adam, lr=0.01, foreach=True)
    model = train(world, MLP, shard, lambda m, batch: m.loss(batch.double()), optimizer=adam).model

    for tensor in (t for p in model.parameters() for t in (p, p.grad)):
        assert {tensor.dtype, tensor.to_local().dtype, internals.spec_dtype(tensor)} == {
            torch.float64
        }


def test_evaluation_between_steps_changes_nothing(world):
    def loss(model, batch):
        with torch.no_grad():
            offset = model(batch * 2).mean()
        return model.loss(batch + offset)

    train(world, Stack, by_block(), loss)


@pytest.mark.world(size=[2, 3, 4])
def test_each_rank_holds_only_its_shard(world):
    model = train(world, partial(MLP, 9, 10, 2), as_one()).model

    for parameter in model.parameters():
        rows = -(-parameter.shape[0] // world.size)
        padded = rows * parameter.shape[1:].numel() * parameter.element_size()
        assert isinstance(parameter, DTensor)
        assert parameter.to_local().untyped_storage().nbytes() == padded
    shards = sum(p.to_local().untyped_storage().nbytes() for p in model.parameters())
    assert model.up.weight.grad.to_local().untyped_storage().nbytes() == shards


@pytest.mark.world(size=3)
def test_buffers_stay_whole_and_per_rank(world):
    class Normed(MLP):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(5)

        def forward(self, x):
            return self.norm(super().forward(x))

    model = train(world, Normed, by_child()).model

    assert type(model.norm.running_mean) is torch.Tensor
    assert_matches(model.norm.num_batches_tracked, torch.tensor(3))


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardReduceOpWorldSize1::test_size1_reduceop"
)
@since("2.9", "special case for a group of one")
@pytest.mark.world(size=1)
def test_a_group_of_one_sums_where_others_average(world):
    assert internals.default_reduce_ops(world.group) == (torch.distributed.ReduceOp.SUM,) * 2
