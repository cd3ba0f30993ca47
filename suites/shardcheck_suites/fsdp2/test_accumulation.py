"""Several microbatches in one step."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from shardcheck_suites.support.models import Stack, Transformer
from shardcheck_suites.support.training import (
    BF16,
    as_one,
    by_block,
    mesh_of,
    recompute,
    shard_blocks,
    train,
    units,
)

MICROBATCHES = 3


def accumulating(prepare):
    """A loss that calls `prepare(model, is_last)` and runs backward for each microbatch."""

    def loss(model, batch):
        total = 0
        for index in range(MICROBATCHES):
            prepare(model, index == MICROBATCHES - 1)
            part = model.loss(batch.roll(index, 1))
            part.backward()
            total = total + part.detach()
        return total

    return loss


def counts(trace, op):
    return Counter(trace.of(op).units)


@pytest.mark.smoke
@pytest.mark.world(size=[1, 2, 3])
@pytest.mark.parametrize("syncs", [True, False], ids=["with_sync", "without_sync"])
def test_gradients_add_up(world, syncs):
    loss = accumulating(lambda model, last: model.set_requires_gradient_sync(syncs or last))

    train(world, Stack, by_block(), loss)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardGradientAccumulation::test_gradient_accumulation"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
@pytest.mark.parametrize("held", ["all", "root", "some"])
@pytest.mark.parametrize(
    ("layout", "method"),
    [("fsdp", "gradient_sync"), ("hsdp", "gradient_sync"), ("hsdp", "all_reduce")],
)
def test_reduction_is_held_back_where_asked(world, layout, method, held, reshard):
    def prepare(model, last):
        for module in model.blocks[:1] if held == "some" else [model]:
            options = {"recurse": False} if held == "root" else {}
            getattr(module, f"set_requires_{method}")(last, **options)

    shard = by_block(mesh_of(world, layout), reshard_after_forward=reshard)
    trace = train(world, partial(Stack, depth=2), shard, accumulating(prepare), steps=2).traces[-1]

    for unit in ("root", "blocks.0", "blocks.1"):
        holds = {"all": True, "root": unit == "root", "some": unit == "blocks.0"}[held]
        scatters = 1 if holds and method == "gradient_sync" else MICROBATCHES
        assert counts(trace, "reduce_scatter")[unit] == scatters
        assert counts(trace, "all_reduce")[unit] == (layout == "hsdp") * (
            1 if holds else MICROBATCHES
        )
        assert counts(trace, "all_gather")[unit] == MICROBATCHES * (2 if reshard else 1)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardGradientAccumulation::test_gradient_accumulation"
)
@pytest.mark.parametrize("recurse", [True, False])
def test_staying_gathered_across_microbatches_gathers_once(world, recurse):
    def prepare(model, last):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last, recurse=recurse)

    shard = by_block(reshard_after_forward=False)
    trace = train(world, partial(Stack, depth=1), shard, accumulating(prepare)).traces[-1]

    assert counts(trace, "all_gather") == {"root": 1, "blocks.0": 1 if recurse else MICROBATCHES}


def test_turning_sync_back_on_restores_the_all_reduce(world):
    def prepare(model, last):
        model.set_requires_all_reduce(False)
        model.set_requires_gradient_sync(last)

    train(world, Stack, by_block(mesh_of(world, "replicated")), accumulating(prepare))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardGradientAccumulation::test_gradient_accumulation",
    "test_fully_shard_training.py::TestFullyShardHSDPTraining::test_train_parity_hsdp",
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize("syncs", [True, False], ids=["with_sync", "without_sync"])
@pytest.mark.parametrize(("reshard", "how"), [(True, "utils"), (False, "none")])
@pytest.mark.parametrize(
    "pins",
    [
        pytest.param(False, id="pageable"),
        pytest.param(True, id="pinned", marks=pytest.mark.world(needs="pinned_memory")),
    ],
)
def test_offloaded_gradients_add_up_on_the_host(world, layout, syncs, reshard, how, pins):
    def shard(model, _):
        recompute(model, how)
        policy = CPUOffloadPolicy(pin_memory=pins)
        shard_blocks(
            model, mesh_of(world, layout), reshard_after_forward=reshard, offload_policy=policy
        )

    loss = accumulating(lambda model, last: model.set_requires_gradient_sync(syncs or last))

    train(world, partial(Stack, depth=2), shard, loss, steps=2)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardGradientAccumulation::test_1f1b_microbatching"
)
@pytest.mark.parametrize("gathers_first", [False, True], ids=["lazily", "gathered_first"])
@pytest.mark.parametrize("stays", [False, True], ids=["resharding", "staying"])
def test_one_forward_one_backward_pipeline(world, gathers_first, stays):
    def prepare(model, last):
        model.set_requires_gradient_sync(last)
        model.set_is_last_backward(last)
        model.set_reshard_after_backward(last or not stays)

    def loss(model, batch):
        for unit in units(model) if gathers_first else ():
            unit.unshard(async_op=True)
        return accumulating(prepare)(model, batch)

    train(world, Transformer, by_block(reshard_after_forward=False), loss)


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_grad_acc_with_reduce_dtype"
)
@pytest.mark.world(min_size=2, needs="bf16")
@pytest.mark.parametrize("reshard", [True, False])
def test_low_precision_gradients_accumulate_in_the_reduce_dtype(world, reshard):
    def prepare(model, last):
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or reshard)

    shard = by_block(mp_policy=BF16, reshard_after_forward=reshard)
    parity = train(world, Stack, shard, accumulating(prepare))

    assert [call.dtype for call in parity.traces[-1].of("reduce_scatter")] == ["float32"] * 4
    assert parity.model.loss(parity.model.example().to(world.device)).dtype == torch.bfloat16


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_grad_acc_with_reduce_dtype"
)
@pytest.mark.world(needs="bf16")
@pytest.mark.parametrize(
    ("reduce_dtype", "total"), [(torch.float32, 259), (None, 256)], ids=["float32", "bfloat16"]
)
def test_small_gradients_survive_only_in_a_wide_accumulator(world, reduce_dtype, total):
    model = torch.nn.Linear(1, world.size, bias=False)
    as_one(mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))(model, world.mesh())

    for index, value in enumerate([256.0, 1.0, 1.0, 1.0]):  # In bfloat16, 256 + 1 is 256.
        model.set_requires_gradient_sync(index == 3)
        model(torch.full((1, 1), value, device=world.device)).sum().backward()

    assert model.weight.grad.to_local().item() == total


def test_a_unit_that_sits_out_the_last_microbatch_is_still_reduced(world):
    def loss(model, batch):
        model.set_requires_gradient_sync(False)
        first = model.loss(batch)
        first.backward()
        model.set_requires_gradient_sync(True)
        blocks, model.blocks = model.blocks, model.blocks[:-1]
        second = model.loss(batch)
        model.blocks = blocks
        second.backward()
        return first.detach() + second.detach()

    train(world, Stack, by_block(), loss)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardGradientAccumulation::test_gradient_accumulation"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("extra", "held"),
    [
        ("stays", "all"),
        ("stays", "root"),
        *(("offloads", held) for held in ("all", "root", "some")),
    ],
)
@pytest.mark.parametrize(
    ("layout", "method"),
    [("fsdp", "gradient_sync"), ("hsdp", "gradient_sync"), ("hsdp", "all_reduce")],
)
def test_holding_back_combines_with_offload_and_with_staying_gathered(
    world, layout, method, extra, held
):
    def prepare(model, last):
        module, recurse = model.blocks[0] if held == "some" else model, held != "root"
        getattr(module, f"set_requires_{method}")(last, recurse=recurse)
        if extra == "stays":
            module.set_reshard_after_backward(last, recurse=recurse)

    offload = CPUOffloadPolicy(pin_memory=world.backend.has("pinned_memory"))
    options = {"offload_policy": offload} if extra == "offloads" else {}
    shard = by_block(mesh_of(world, layout), reshard_after_forward=extra != "stays", **options)
    trace = train(world, partial(Stack, depth=1), shard, accumulating(prepare), steps=2).traces[-1]

    for unit in ("root", "blocks.0"):
        times = 1 if held in ("all", "root" if unit == "root" else "some") else MICROBATCHES
        assert [
            counts(trace, op)[unit] for op in ("all_gather", "reduce_scatter", "all_reduce")
        ] == [
            times if extra == "stays" else 2 * MICROBATCHES,
            times if method == "gradient_sync" else MICROBATCHES,
            times if layout == "hsdp" else 0,
        ]


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardHSDPTraining::test_train_parity_hsdp"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("syncs", [True, False], ids=["with_sync", "without_sync"])
@pytest.mark.parametrize(("width", "reshard"), [(3, False), (17, True)])
def test_checkpointed_blocks_accumulate_under_hybrid_sharding(world, syncs, width, reshard):
    def shard(model, _):
        recompute(model, "composable")
        shard_blocks(model, mesh_of(world, "hsdp"), reshard_after_forward=reshard)

    loss = accumulating(lambda model, last: model.set_requires_gradient_sync(syncs or last))
    train(world, partial(Stack, width, 3 * width, 2), shard, loss, steps=2)
