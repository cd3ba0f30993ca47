import pytest

from shardcheck.dry_run.allocator import has_expandable_segments, reserved

MIB = 2**20


def test_requests_are_served_from_segments_of_three_sizes():
    assert reserved([(1, 0, 0, 9), (MIB, 0, 1, 8)]) == 2 * MIB
    assert reserved([(2 * MIB, 0, 0, 9), (9 * MIB, 0, 1, 8)]) == 20 * MIB
    assert reserved([(31 * MIB, 0, 0, 9)]) == 32 * MIB


def test_a_freed_block_is_reused_by_its_own_stream_only():
    assert reserved([(40 * MIB, 0, 0, 1), (40 * MIB, 0, 2, 3)]) == 40 * MIB
    assert reserved([(40 * MIB, 0, 0, 1), (40 * MIB, 1, 2, 3)]) == 80 * MIB


def test_neighbours_merge_within_a_segment_and_not_across_two():
    halves = [(20 * MIB, 0, 2, 4), (20 * MIB, 0, 3, 5), (40 * MIB, 0, 6, 7)]

    assert reserved([(40 * MIB, 0, 0, 1), *halves]) == 40 * MIB
    assert reserved(halves) == 80 * MIB


def test_an_expandable_segment_grows_by_pages_and_all_its_neighbours_merge():
    growing = [(30 * MIB, 0, 0, 1), (50 * MIB, 0, 2, 3), (1, 0, 4, 5)]

    assert reserved(growing) == 82 * MIB
    assert reserved(growing, expandable=True) == 62 * MIB


def test_an_expandable_segment_fills_a_gap_before_it_grows():
    gap = [(40 * MIB, 0, 0, 2), (20 * MIB, 0, 1, 9)]

    assert reserved([*gap, (40 * MIB, 0, 3, 4)], expandable=True) == 60 * MIB
    assert reserved([*gap, (41 * MIB, 0, 3, 4)], expandable=True) == 120 * MIB


@pytest.mark.parametrize("name", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments_are_read_from_either_variable(name):
    assert has_expandable_segments({name: "max_split_size_mb:64, expandable_segments: True"})
    assert not has_expandable_segments({name: "expandable_segments:False"})
    assert not has_expandable_segments({})
