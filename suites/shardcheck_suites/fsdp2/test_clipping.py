"""Gradient clipping and scaling see the whole gradient, though each rank has a part."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

from shardcheck import assert_gradients_match, assert_matches, record_collectives
from shardcheck_suites.support.models import Stack, Transformer
from shardcheck_suites.support.parallel import split_layers
from shardcheck_suites.support.schedules import tally
from shardcheck_suites.support.training import (
    by_block,
    host_backward,
    shard_blocks,
    train,
    with_reference,
)


def check_clipping(model, reference, order, all_reduces):
    expected = clip_grad_norm_(reference.parameters(), 0.01, order)
    assert expected > 0.02

    with record_collectives() as trace:
        norm = clip_grad_norm_(model.parameters(), 0.01, order, foreach=True)

    assert isinstance(norm, DTensor)
    assert tally(trace) == {"all_reduce": all_reduces}
    assert_matches(norm.full_tensor(), expected, "the norm")
    assert_gradients_match(model, reference)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_clip_grad_norm_.py::TestClipGradNormWorldSize2::test_clip_grad_norm_1d"
)
@pytest.mark.parametrize("order", [2, 1, float("inf")])
def test_clipping_uses_the_global_norm(world, order):
    model, batch, reference = with_reference(world, Transformer())
    shard_blocks(model, world.mesh()).loss(batch).backward()

    check_clipping(model, reference, order, all_reduces=1)


@pytest.mark.covers(
    "test_fully_shard_clip_grad_norm_.py::TestClipGradNormWorldSize4::test_clip_grad_norm_2d"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("order", [2, 1, 3, float("inf")])
def test_clipping_with_tensor_parallelism(world, order):
    model, mesh = Stack(4, 8), world.mesh(dp=2, tp=2)
    _, _, reference = with_reference(world, model)
    data = [model.example() for _ in range(2)]
    reference.zero_grad()
    host_backward(reference, data)
    split_layers(model, mesh["tp"])
    shard_blocks(model, mesh["dp"]).loss(data[world.rank // 2].to(world.device)).backward()

    check_clipping(model.blocks, reference.blocks, order, all_reduces=2)


@pytest.mark.world(size=[3, 4])
def test_training_with_clipping(world):
    clip = lambda model: clip_grad_norm_(model.parameters(), 0.05)  # noqa: E731

    train(world, partial(Stack, 2, 5), by_block(), before_step=clip)


@pytest.mark.covers(
    "test_fully_shard_grad_scaler.py::TestFullyShardGradientScaler::test_gradient_scaler"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("tp", [1, 2], ids=["fsdp", "with_tp"])
@pytest.mark.parametrize("overflows", [False, True], ids=["finite", "inf_on_one_rank"])
def test_all_ranks_skip_the_step_when_one_overflows(world, tp, overflows):
    model, mesh = Stack(4, 8, depth=2), world.mesh(dp=-1, tp=tp)
    if tp > 1:
        split_layers(model, mesh["tp"])
    shard_blocks(model, mesh["dp"])
    parameters = list(model.blocks.parameters())
    optimizer = torch.optim.Adam(parameters, lr=0.1)
    scaler = torch.amp.GradScaler(world.device.type, init_scale=2.0)
    scaler.scale(model.loss(model.example().to(world.device))).backward()
    scaled = parameters[-2].grad.to_local().clone()
    before = parameters[-2].to_local().detach().clone()
    if overflows and world.rank == 3:
        parameters[0].grad.to_local()[0, 0] = float("inf")

    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()

    assert torch.equal(parameters[-2].grad.to_local(), scaled / 2)
    assert torch.equal(parameters[-2].to_local(), before) == overflows
    assert bool(optimizer.state) != overflows
    assert scaler.get_scale() == (1.0 if overflows else 2.0)


@pytest.mark.covers(
    "test_fully_shard_clip_grad_norm_.py::TestClipGradNormWorldSize4::test_clip_grad_norm_2d"
)
@pytest.mark.world(size=4, needs="coalesced_gather")
@pytest.mark.parametrize("order", [2, 1, 3, float("inf")])
def test_clipping_counts_a_sequence_parallel_norm_once(world, order):
    model, mesh = Stack(4, 8, depth=1), world.mesh(dp=2, tp=2)
    model.blocks.append(norm := nn.LayerNorm(4))
    _, _, reference = with_reference(world, model)
    data = [model.example() for _ in range(2)]
    reference.zero_grad()
    host_backward(reference, data)
    split_layers(model, mesh["tp"])
    norm.register_forward_pre_hook(
        lambda _, args: DTensor.from_local(args[0], mesh["tp"], [Replicate()]).redistribute(
            placements=[Shard(0)]
        )
    )
    parallelize_module(norm, mesh["tp"], SequenceParallel(sequence_dim=0))
    norm.register_forward_hook(lambda *call: call[-1].full_tensor())
    shard_blocks(model, mesh["dp"]).loss(data[world.rank // 2].to(world.device)).backward()

    check_clipping(model.blocks, reference.blocks, order, all_reduces=2)
