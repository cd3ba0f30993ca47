"""Features that only some hardware has."""

import copy

import pytest
import torch

from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Stack
from shardcheck_suites.support.releases import feature
from shardcheck_suites.support.training import (
    batches,
    by_child,
    shard_blocks,
    train,
    units,
)


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardAllocFromPG::test_fully_shard_alloc_from_pg"
)
@pytest.mark.world(needs="group_allocator")
@pytest.mark.parametrize("enabled", [False, True])
def test_buffers_come_from_the_process_group_when_asked(world, enabled, monkeypatch):
    library = internals.library_of(world.group, world.device)
    if not library.supports_tensor_alloc(world.device):
        pytest.skip("these devices have no multicast support")
    allocate, sizes = type(library).allocate_tensor, []

    def counted(self, size, **options):
        sizes.append(size)
        return allocate(self, size, **options)

    def shard(model, mesh):
        for unit in units(shard_blocks(model, mesh)):
            unit.set_allocate_memory_from_process_group_for_comm(enabled)

    monkeypatch.setattr(type(library), "allocate_tensor", counted)

    train(world, Stack, shard)

    assert bool(sizes) == enabled


@pytest.mark.covers("test_fully_shard_comm.py::TestFullyShardSymmMem::test_fully_shard_symm_mem")
@feature("set_symm_mem_for_comm")
@pytest.mark.world(needs="symmetric_memory", fresh=True)
@pytest.mark.parametrize("forces_sum", [True, False])
def test_training_through_symmetric_memory(world, forces_sum):
    def shard(model, mesh):
        for unit in units(shard_blocks(model, mesh)):
            unit.set_force_sum_reduction_for_comms(forces_sum)
            unit.set_symm_mem_for_comm()

    train(world, lambda: Stack(256, 512), shard)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardCudaGraph::test_two_layer_fully_shard_cudagraph"
)
@pytest.mark.world(needs="graphs", fresh=True)
def test_a_captured_step_replays_exactly(world):
    model, backend = MLP(8, 8, bias=False), world.backend
    by_child()(model, world.mesh())
    static, side = model.example().to(world.device), backend.stream()

    def run():
        model.zero_grad()
        output = model(static)
        output.sum().backward()
        return [output.detach(), *(parameter.grad.to_local() for parameter in model.parameters())]

    backend.synchronize()
    with backend.use_stream(side):
        run()
    backend.synchronize()
    with backend.capture(side) as replay:
        captured = run()

    for _ in range(2):
        static.copy_(batches(world, model)[world.rank])
        replay()
        replayed = copy.deepcopy(captured)
        with backend.use_stream(side):
            backend.synchronize()
            eager = run()
        backend.synchronize()
        assert all(map(torch.equal, replayed, eager))
