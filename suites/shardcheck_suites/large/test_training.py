import copy
import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardcheck import assert_matches
from shardcheck_suites.support.models import MLP, Stack
from shardcheck_suites.support.parallel import split_layers
from shardcheck_suites.support.training import ShardSGD, host_backward, local, shard_blocks, train

pytestmark = [pytest.mark.large, pytest.mark.world(size=2, timeout=300)]
ELEMENTS, STEPS = 64 * 2**20 // 4, 300
each_parallelism = pytest.mark.parametrize("parallelism", ["fsdp2", "ddp", "tensor_parallel"])


@pytest.mark.parametrize("parallelism", ["fsdp2", "ddp"])
def test_parity_with_64_mib_of_gradients_in_one_collective(world, parallelism):
    def shard(model, mesh):
        if parallelism == "ddp":  # Its first step has one bucket.
            return nn.parallel.DistributedDataParallel(model.to(world.device), bucket_cap_mb=128)
        return fully_shard(model, mesh=mesh)

    def loss(model, batch):
        return (model(batch) - 1).square().mean()

    train(world, lambda: MLP(2049, 4097), shard, loss, steps=1)


class Wide(MLP):
    def example(self):
        return torch.randn(ELEMENTS // self.width + 1, self.width)


def test_parity_with_64_mib_of_activations_in_one_collective(world):
    model = Wide(1025, 6)
    reference, batch = copy.deepcopy(model).double(), model.example()
    split_layers(model.to(world.device), world.mesh())
    ours, theirs = (
        batch.to(world.device, copy=True).requires_grad_(),
        batch.double().requires_grad_(),
    )

    outputs = model(ours), reference(theirs)
    for output in outputs:
        output.square().sum().backward()

    assert_matches(*outputs, "the output")
    assert_matches(ours.grad, theirs.grad, "the input's gradient")
    for (name, parameter), expected in zip(
        model.named_parameters(), reference.parameters(), strict=True
    ):
        assert_matches(parameter.grad, expected.grad, name)


def long_run(world, parallelism, model, data):
    """Yields after each step."""
    model = forward = copy.deepcopy(model).to(world.device)
    if parallelism == "fsdp2":
        shard_blocks(model, world.mesh())
    elif parallelism == "ddp":
        forward = nn.parallel.DistributedDataParallel(model)
    else:
        split_layers(model, world.mesh())
    optimizer = ShardSGD(list(model.parameters()))
    for batches in data:
        batch = batches.flatten(0, 1) if parallelism == "tensor_parallel" else batches[world.rank]
        (forward(batch.to(world.device)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


@each_parallelism
def test_a_long_run_ends_at_the_reference_with_the_same_bits_twice(world, parallelism):
    reference, data = Stack(6, 8, depth=2), torch.randn(STEPS, world.size, 4, 6)

    (*_, first), (*_, second) = (long_run(world, parallelism, reference, data) for _ in range(2))
    optimizer = ShardSGD(list(reference.double().parameters()))
    for batches in data:
        host_backward(reference, list(batches))
        optimizer.step()
        optimizer.zero_grad()

    runs = first.named_parameters(), second.parameters(), reference.parameters()
    for (name, ours), again, expected in zip(*runs, strict=True):
        assert local(ours).cpu().equal(local(again).cpu()), f"{name} differs between two runs"
        assert_matches(ours, expected, name)


@pytest.mark.world(needs="memory_stats")
@each_parallelism
def test_memory_stays_flat_through_a_long_run(world, parallelism):
    held = []

    run = long_run(world, parallelism, Stack(6, 8, depth=2), torch.randn(STEPS, world.size, 4, 6))
    for step, _ in enumerate(run):
        if step % 25 == 24:
            world.backend.synchronize()
            gc.collect()
            held.append(world.backend.memory_allocated())

    # A library may let go of a buffer a moment late, so the least of a few looks counts.
    assert min(held[-3:]) <= max(held[:3]), f"bytes allocated, every 25 steps: {held}"
