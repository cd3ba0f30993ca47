from shardcheck.dry_run.allocator import reserved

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
