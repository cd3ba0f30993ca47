import csv
import lzma
import math

import pytest

from paths import TESTS
from shardcheck.dry_run.allocator import CachingAllocator, OutOfMemory
from shardcheck.dry_run.allocator_options import MIB, AllocatorOptions, settings_in

RECORDS = sorted((TESTS / "cuda" / "allocations").glob("*.tsv.xz"))


def allocator(settings="", limit=math.inf):
    return CachingAllocator(AllocatorOptions.parse(settings), limit * MIB)


def cache(made, *mebibytes, stream=0):
    for block in [made.allocate(size * MIB, stream) for size in mebibytes]:
        made.free(block)
    return made


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.name.partition(".")[0])
def test_an_h100s_requests_make_its_segments(path):
    with lzma.open(path, "rt") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    segments = [row for row in rows if row["action"] == "segment_alloc"]
    addresses = (int(row["address"], 16) for row in segments)
    made, alive = CachingAllocator(AllocatorOptions(), addresses=addresses), {}

    for row in rows:
        if row["action"] == "alloc":
            alive[row["address"]] = made.allocate(int(row["bytes"]), int(row["stream"], 16))
        elif row["action"] == "free_completed":
            made.free(alive.pop(row["address"]))

    assert made.segments == [int(row["bytes"]) for row in segments] != []


def test_a_freed_block_is_reused_by_its_own_stream_only():
    assert cache(cache(allocator(), 40), 40).reserved == 40 * MIB
    assert cache(cache(allocator(), 40), 40, stream=1).reserved == 80 * MIB


def test_a_block_that_another_stream_uses_is_held_back():
    made = allocator()
    made.free(block := made.allocate(40 * MIB, 0), is_in_use_elsewhere=True)
    made.allocate(40 * MIB, 0)
    assert made.reserved == 80 * MIB

    made.reuse(block)

    assert cache(made, 40).reserved == 80 * MIB


def test_the_cache_is_released_before_a_request_fails():
    made = cache(cache(allocator(limit=70), 30, 30), 60)

    assert (made.reserved, made.retries) == (60 * MIB, 1)


@pytest.mark.parametrize(
    ("settings", "fits"),
    [("", False), ("expandable_segments:True", True), ("max_split_size_mb:40", True)],
)
def test_a_small_tensor_holds_a_whole_segment_unless_an_option_prevents_it(settings, fits):
    made = cache(allocator(settings, limit=200), 100)
    made.allocate(12 * MIB, 0)

    if fits:
        assert cache(made, 120).most_reserved <= 200 * MIB
    else:
        with pytest.raises(OutOfMemory):
            cache(made, 120)


def test_an_expandable_segment_grows_by_pages_and_gives_them_back():
    made = cache(cache(allocator("expandable_segments:True"), 30), 50)
    assert made.reserved == 60 * MIB

    made.empty_cache()

    assert made.reserved == 0


def test_idle_segments_are_collected_past_the_threshold():
    plain, collecting = (
        cache(cache(allocator(settings, limit=200), 60, 60), 70)
        for settings in ("", "garbage_collection_threshold:0.5")
    )

    assert (plain.reserved, collecting.reserved) == (190 * MIB, 70 * MIB)


def test_sizes_are_rounded_between_powers_of_two():
    options = AllocatorOptions.parse("roundup_power2_divisions:[256:1, >:4]")

    assert [options.rounded(size * MIB) // MIB for size in (130, 1200)] == [130, 1280]


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_options_are_read_from_either_variable(name):
    settings = settings_in({name: "max_split_size_mb:64, expandable_segments: True"})

    assert AllocatorOptions.parse(settings) == AllocatorOptions(True, 64 * MIB)
