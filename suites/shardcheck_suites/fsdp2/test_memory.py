"""S is a rank's share of the model, B one whole block, and R the root's own parameters."""

import gc
import weakref

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from shardcheck_suites.support import comms, internals
from shardcheck_suites.support.memory import LiveBytes, collect_until, size_of
from shardcheck_suites.support.models import Stack, Transformer
from shardcheck_suites.support.releases import feature
from shardcheck_suites.support.training import (
    mesh_of,
    shard_blocks,
    step,
)


class Allocator:
    """`LiveBytes` by the device's own statistics."""

    def __init__(self, backend):
        self._backend = backend

    def __enter__(self):
        self._base = self._backend.memory_allocated()
        self._backend.reset_peak_memory()
        return self

    def __exit__(self, *_):
        pass

    def now(self):
        return self._backend.memory_allocated() - self._base

    def take_peak(self):
        peak = self._backend.peak_memory() - self._base
        self._backend.reset_peak_memory()
        return peak


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_memory.py::TestFullyShardMemory::test_fully_shard_training_memory"
)
@pytest.mark.parametrize(
    "meter", ["storages", pytest.param("allocator", marks=pytest.mark.world(needs="memory_stats"))]
)
@pytest.mark.parametrize(
    "setup",
    [
        "reshard",
        "keep",
        "step_in_backward",
        pytest.param("offload", marks=pytest.mark.world(needs="device_memory")),
    ],
)
def test_peak_memory_of_each_phase(world, setup, meter):
    step(world, Stack(256, 512, 1).to(world.device))  # Libraries allocate their workspaces once.
    model = Stack(256, 512, depth=4)
    whole, block, root = size_of(model), size_of(model.blocks[0]), size_of(model.stem)
    share, slack = (setup != "offload") * whole // world.size, block // 8
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if setup == "offload" else {}

    with LiveBytes(world.device) if meter == "storages" else Allocator(world.backend) as memory:
        shard_blocks(
            model, world.mesh(), reshard_after_forward=None if setup != "keep" else False, **options
        )
        gc.collect()
        assert share <= memory.now() <= share + slack
        assert memory.take_peak() <= share + 1.5 * block + slack
        for parameter in model.parameters() if setup == "step_in_backward" else ():
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

        loss = model.loss(model.example().to(world.device))
        gathered = whole if setup == "keep" else root
        assert share + gathered <= memory.now() <= share + gathered + slack
        assert (
            memory.take_peak()
            <= share + (whole + 2 * block if setup == "keep" else root + 3 * block) + slack
        )

        loss.backward()
        gradients = 0 if setup == "step_in_backward" else share
        assert share + gradients <= memory.now() <= share + gradients + slack
        in_flight = whole + 1.5 * block if setup == "keep" else gradients + root + 4.5 * block
        if world.backend.collectives == "gloo" and not world.backend.runs_on_host:
            in_flight += block  # Its reduce-scatter is an all-reduce of a copy on the device.
        assert memory.take_peak() <= share + in_flight + slack

        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        optimizer.step()
        optimizer.zero_grad()
        assert memory.now() <= share + 2 * gradients + slack
        assert memory.take_peak() <= share + 3 * gradients + block + slack


@pytest.mark.covers(
    "test_fully_shard_memory.py::TestFullyShardMemory::test_fully_shard_training_memory_no_gc"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize(("layout", "reshard"), [("fsdp", True), ("fsdp", 2), ("hsdp", True)])
def test_steps_leave_nothing_behind_without_the_cycle_collector(world, layout, reshard):
    model, mesh = Transformer(depth=1), mesh_of(world, layout)
    gc.disable()

    with LiveBytes(world.device) as memory:
        for module in (model.blocks[0].attention, model.blocks[0].feed):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        shard_blocks(model, mesh, reshard_after_forward=reshard)
        shards = memory.now()
        for _ in range(3):
            step(world, model)
            model.zero_grad()
            assert memory.now() <= shards


@pytest.mark.covers("test_fully_shard_memory.py::TestFullyShardMemory::test_fully_shard_del_memory")
@pytest.mark.parametrize("trains", [False, True], ids=["new", "trained"])
def test_deleting_a_model_frees_its_shards(world, trains):
    model = shard_blocks(Transformer(words=12), world.mesh())
    storages = [weakref.ref(p.to_local().untyped_storage()) for p in model.parameters()]
    assert sum(storage().nbytes() for storage in storages) == size_of(model) // world.size
    if trains:
        step(world, model)

    del model
    collect_until(lambda: all(storage() is None for storage in storages))

    assert not any(storage() is not None for storage in storages)


@feature("reset_iter_state")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_a_reset_frees_the_buffers_of_a_failed_backward(world, layout):
    with LiveBytes(world.device) as memory:
        model = shard_blocks(Stack(depth=4), mesh_of(world, layout))
        model.blocks[1].down.register_full_backward_pre_hook(lambda *_: 1 / 0)
        shards = memory.now()
        with pytest.raises(ZeroDivisionError):
            step(world, model)

        model.reset_iter_state()
        model.zero_grad()
        gc.collect()

        assert memory.now() <= shards


def test_a_forward_without_gradients_keeps_no_buffer(world):
    with LiveBytes(world.device) as memory, torch.no_grad():
        model = Stack(64, 64).to("meta")
        shard_blocks(model, world.mesh(), reshard_after_forward=True).to_empty(device=world.device)
        shards = memory.now()

        model(torch.zeros(1, 64, device=world.device))

        assert memory.now() == shards


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_reduce_scatter_max_input_buffers_resolves_to_max"
)
@feature("set_reduce_scatter_max_input_buffers")
@pytest.mark.parametrize(
    ("limit", "where", "own"),
    [(1, None, [1, 1]), (2, "root", [2, 2]), (3, "root_alone", [1, 1]), (3, "block", [3, 1])],
)
def test_the_largest_limit_on_reduction_buffers_holds_for_all(world, limit, where, own):
    def count(output, whole):
        buffers.append(weakref.ref(whole.untyped_storage()))
        memory.now()
        alive.append(sum(buffer() is not None for buffer in buffers))

    model, buffers, alive = shard_blocks(Stack(depth=4), world.mesh()), [], []
    if where == "root":
        model.set_reduce_scatter_max_input_buffers(limit)
    elif where:
        (model.blocks[0] if where == "block" else model).set_reduce_scatter_max_input_buffers(
            limit, recurse=False
        )
    comms.before_reduce_scatter(model, count)

    with LiveBytes(world.device) as memory:
        step(world, model)

    assert alive == [min(number, limit) for number in range(1, 6)]
    assert [internals.own_buffer_limit(block) for block in model.blocks[:2]] == own


@pytest.mark.covers("test_fully_shard_memory.py::TestFullyShardMemory::test_fully_shard_del_memory")
@pytest.mark.parametrize(
    "meter", ["storages", pytest.param("allocator", marks=pytest.mark.world(needs="memory_stats"))]
)
def test_deleting_a_model_returns_all_of_its_memory(world, meter):
    step(world, Stack(256, 512, 1).to(world.device))  # Libraries allocate their workspaces once.
    mesh = world.mesh()
    gc.collect()

    with LiveBytes(world.device) if meter == "storages" else Allocator(world.backend) as memory:
        model = shard_blocks(Stack(256, 512), mesh)
        step(world, model)
        assert memory.now() >= 2 * size_of(model) // world.size
        del model
        world.backend.synchronize()
        collect_until(lambda: memory.now() == 0)

        assert memory.now() == 0


@pytest.mark.covers(
    "test_fully_shard_memory.py::TestFullyShardMemory::test_fully_shard_training_memory_no_gc"
)
def test_optimizer_steps_leave_nothing_behind_without_the_cycle_collector(world):
    sizes = []
    gc.disable()

    with LiveBytes(world.device) as memory:
        model = shard_blocks(Stack(depth=1), world.mesh())
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(4):
            step(world, model)
            optimizer.step()
            optimizer.zero_grad()
            sizes.append(memory.now())

    assert max(sizes[1:]) <= sizes[0]
