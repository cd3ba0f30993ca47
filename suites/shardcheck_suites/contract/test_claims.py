"""Each capability that a backend has not disowned must work. Declare the rest in `lacks`."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Shard

from shardcheck import CAPABILITIES, assert_matches
from shardcheck_suites.support import internals, releases
from shardcheck_suites.support.models import HOST

CLAIMS = {}


def claim(check):
    CLAIMS[check.__name__] = check
    return check


def computes_in(world, dtype):
    """One unit in the last place must survive a kernel and a collective."""
    value = torch.tensor([1 + torch.finfo(dtype).eps], dtype=dtype)
    tensor = value.to(world.device) * (world.rank == 0)
    dist.all_reduce(tensor)
    assert tensor.dtype == dtype and torch.equal(tensor.cpu(), value)
    a, b = torch.randn(2, 8, 8, dtype=torch.float64).to(dtype)
    assert_matches(a.to(world.device) @ b.to(world.device), a.double() @ b.double())


@claim
def bf16(world):
    computes_in(world, torch.bfloat16)


@claim
def fp16(world):
    computes_in(world, torch.float16)


@claim
def float64(world):
    computes_in(world, torch.float64)


@claim
def float8(world):
    values = torch.randn(8).to(torch.float8_e4m3fn)
    assert torch.equal(values.to(world.device).clone().float().cpu(), values.float())


@claim
def device_memory(world):
    host = torch.ones(3)
    host.to(world.device).zero_()
    assert world.device.type != HOST.type and host.tolist() == [1, 1, 1]


@claim
def pinned_memory(world):
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(torch.ones(4, device=world.device), non_blocking=True)
    world.backend.synchronize()
    assert pinned.is_pinned() and pinned.tolist() == [1] * 4


@claim
def memory_stats(world):
    backend, size = world.backend, 1 << 22
    before = backend.memory_allocated()
    tensor = torch.zeros(size, dtype=torch.uint8, device=world.device)
    assert backend.memory_allocated() >= before + size
    del tensor
    backend.synchronize()
    assert backend.memory_allocated() < before + size <= backend.peak_memory()
    backend.reset_peak_memory()
    assert backend.peak_memory() < before + size


@claim
def streams(world):
    backend = world.backend
    side, done = backend.stream(), backend.event()
    with backend.use_stream(side):
        assert backend.current_stream() == side
        tensor = torch.ones(1 << 16, device=world.device).cumsum(0)
        done.record()
    assert backend.current_stream() != side
    backend.current_stream().wait_event(done)
    tensor.record_stream(backend.current_stream())
    assert tensor[-1].item() == 1 << 16 and done.query()


def reduced(world, op):
    part = torch.zeros(1, device=world.device)
    releases.reduce_scatter(
        part, torch.full((2,), 2.0 + 4 * world.rank, device=world.device), op=op
    )
    return part.item()


@claim
def reduce_avg(world):
    assert reduced(world, ReduceOp.AVG) == 4


@claim
def reduce_premul_sum(world):
    assert reduced(world, releases.premul_sum(0.25)) == 2


@claim
def send_recv(world):
    ours, theirs = (torch.full((3,), float(world.rank), device=world.device) for _ in range(2))
    ops = [
        dist.P2POp(dist.isend, ours, 1 - world.rank),
        dist.P2POp(dist.irecv, theirs, 1 - world.rank),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert theirs.tolist() == [1 - world.rank] * 3


@claim
def coalesced_gather(world):
    part = torch.full((1,), float(world.rank), device=world.device)
    assert DTensor.from_local(part, world.mesh(), [Shard(0)]).full_tensor().tolist() == [0, 1]


def compiles(world, backend):
    x = torch.randn(8)
    assert_matches(
        torch.compile(lambda x: x.sin() * 2, backend=backend)(x.to(world.device)), x.sin() * 2
    )


@claim
def compile(world):
    compiles(world, "aot_eager")


@claim
def codegen(world):
    compiles(world, world.backend.compiler)


@claim
def graphs(world):
    counter = torch.zeros(1, device=world.device)
    with world.backend.capture(world.backend.stream()) as replay:
        counter += 1
    replay()
    replay()
    assert counter.item() == 2


@claim
def group_allocator(world):
    library = internals.library_of(world.group, world.device)
    if not library.supports_tensor_alloc(world.device):
        pytest.skip("these devices have no multicast support")
    assert library.allocate_tensor(8, dtype=torch.float32, device=world.device).shape == (8,)


@claim
def symmetric_memory(world):
    from torch.distributed import _symmetric_memory

    tensor = _symmetric_memory.empty(8, device=world.device)
    assert _symmetric_memory.rendezvous(tensor, world.group).world_size == world.size


@claim
def stream_order(world):
    backend = world.backend
    side = backend.stream()
    with backend.timeline() as operations:
        torch.ones(1, device=world.device)
        with backend.use_stream(side):
            torch.ones(1, device=world.device)
            side.wait_stream(backend.stream())
        backend.current_stream().wait_stream(side)
        torch.ones(1, device=world.device)
    first, aside, last = operations
    assert first.can_overlap(aside) and aside.precedes(last) and first.precedes(last)


def case(name):
    marks = [
        pytest.mark.world(size=2, needs=name),
        pytest.mark.slow if name == "codegen" else pytest.mark.smoke,
    ]
    return pytest.param(name, marks=marks)


@pytest.mark.world(size=2)
@pytest.mark.parametrize("capability", [case(name) for name in CAPABILITIES])
def test_a_claimed_capability_works(world, capability):
    CLAIMS[capability](world)


@pytest.mark.smoke
def test_tensors_land_on_the_ranks_own_device(world):
    assert torch.ones(1, device=world.device.type).device == world.device
    assert (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size)
    assert int(os.environ["LOCAL_RANK"]) == world.local_rank


@pytest.mark.smoke
def test_the_library_sums_over_any_number_of_ranks(world):
    dist.all_reduce(total := torch.ones(3, device=world.device))

    assert total.tolist() == [world.size] * 3


@pytest.mark.smoke
def test_seeding_repeats_the_devices_numbers(world):
    draws = []
    for seed in (1, 2, 1):
        world.backend.seed(seed)
        draws.append(torch.rand(8, device=world.device).tolist())

    assert draws[0] == draws[2] != draws[1]


def test_float32_products_are_not_rounded_to_tf32(world):
    a, b = torch.randn(2, 64, 64)

    assert_matches(a.to(world.device) @ b.to(world.device), a.double() @ b.double())
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cudnn.allow_tf32
