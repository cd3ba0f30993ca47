import psutil
import pytest
import torch
import torch.distributed as dist

from shardcheck.bench.collectives import COLLECTIVES, pieces
from shardcheck.bench.transfers import Transfer

pytestmark = pytest.mark.large
MiB = 2**20
PAIRS = pytest.mark.world(needs="send_recv")
each_collective = pytest.mark.parametrize(
    "collective", [pytest.param(c, marks=[PAIRS] if c == "send_recv" else []) for c in COLLECTIVES]
)


def transfer(*arguments, **options):
    __tracebackhide__ = True
    made = Transfer(*arguments, **options)
    made.start()
    made.check()


@pytest.mark.world(size=[2, 3])
@each_collective
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.world(needs="bf16"))],
    ids=["float32", "bfloat16"],
)
def test_sizes_around_each_power_of_four(world, collective, dtype):
    """The odd sizes also start at addresses that no vector load could use."""
    for power in (4**n for n in range(11)):
        for count, offset in ((power, 0), (power + 1, 1), (3 * power // 2 + 6, 3)):
            transfer(world, collective, count, dtype, offset)


@pytest.mark.world(size=2)
@each_collective
@pytest.mark.parametrize(("mebibytes", "odd"), [(32, 0), (256, 1)], ids=["32MiB", "256MiB-odd"])
def test_large_messages(world, collective, mebibytes, odd):
    count = mebibytes * MiB // 4 // pieces(collective, world.size)

    transfer(world, collective, count + 3 * odd, offset=odd)


@pytest.mark.world(size=2, timeout=600)
@each_collective
def test_more_elements_than_an_int32_counts(world, collective):
    needed = 8 * 2**31 * world.size  # The host needs that where it is the device too.
    free = psutil.virtual_memory().available
    if not (world.backend.simulated or world.device.type == "cpu"):
        module, needed = torch.get_device_module(world.device), 4 * 2**31
        free = module.mem_get_info()[0] if hasattr(module, "mem_get_info") else 0
        needed *= world.size if world.backend.shares_devices() else 1
    if min(world.exchange(free)) < needed:
        pytest.skip(f"needs {needed // 2**30} GiB of free memory")

    transfer(world, collective, 2**31 // pieces(collective, world.size) + 5, torch.uint8)


@pytest.mark.world(size=[2, 3])
@pytest.mark.parametrize("groups", [1, 4])
def test_many_collectives_in_flight_at_once(world, groups):
    handles = [dist.new_group() for _ in range(groups)]
    kinds = [collective for collective in COLLECTIVES if collective != "send_recv"]
    transfers = [
        Transfer(world, kinds[n % len(kinds)], 1 + 7 ** (n % 7), group=handles[n // 3 % groups])
        for n in range(256)
    ]

    works = [each.start(async_op=True) for each in transfers]
    for work in reversed(works):
        work.wait()

    for each in transfers:
        each.check()


@pytest.mark.world(size=2, timeout=300)
def test_many_groups_are_made_used_and_destroyed(world):
    def cycle(times):
        for count in range(1, times + 1):
            group = dist.new_group()
            transfer(world, "all_reduce", count, group=group)
            world.exchange(None)
            dist.destroy_process_group(group)
        return process.num_fds(), process.num_threads()

    process = psutil.Process()
    before, after = cycle(8), cycle(64)

    assert all(late - early < 32 for early, late in zip(before, after, strict=True)), (
        f"open files and threads grew from {before} to {after} over 64 groups"
    )
