"""Parameters, gradients and the optimizer step on the host."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from shardcheck_suites.support.models import HOST, MLP, Transformer
from shardcheck_suites.support.training import (
    BF16,
    as_one,
    by_block,
    train,
)

PINNING = pytest.mark.parametrize(
    "pins",
    [
        pytest.param(False, id="pageable"),
        pytest.param(True, id="pinned", marks=pytest.mark.world(needs="pinned_memory")),
    ],
)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group_cpu_offload_eager"
)
@pytest.mark.world(size=[1, 3])
@PINNING
def test_offloaded_training(world, pins):
    shard = by_block(offload_policy=CPUOffloadPolicy(pin_memory=pins), reshard_after_forward=True)

    model = train(world, Transformer, shard).model

    for parameter in model.parameters():
        assert parameter.to_local().device == parameter.grad.to_local().device == HOST
        assert parameter.to_local().is_pinned() == pins or not parameter.to_local().numel()


@pytest.mark.world(needs="bf16")
@PINNING
def test_offload_with_mixed_precision(world, pins):
    train(
        world,
        Transformer,
        by_block(offload_policy=CPUOffloadPolicy(pin_memory=pins), mp_policy=BF16),
    )


@pytest.mark.world(needs="pinned_memory")
def test_offload_pins_by_default_and_again_after_a_conversion(world):
    model = as_one(offload_policy=CPUOffloadPolicy())(MLP(), world.mesh())
    assert model.up.weight.to_local().is_pinned()

    model.to(torch.bfloat16)

    assert all(parameter.to_local().is_pinned() for parameter in model.parameters())


def test_the_base_policy_offloads_nothing(world):
    model = train(world, MLP, as_one(offload_policy=OffloadPolicy())).model

    assert (
        model.up.weight.to_local().device == model.up.weight.grad.to_local().device == world.device
    )


@PINNING
def test_gathered_parameters_are_on_the_device(world, pins):
    model = as_one(offload_policy=CPUOffloadPolicy(pin_memory=pins))(MLP(), world.mesh())

    model.unshard()

    assert {parameter.device for parameter in model.parameters()} == {world.device}
