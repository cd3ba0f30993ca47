import pytest

from shardcheck.dry_run.traffic import Traffic
from shardcheck.protocol.journal import Call

ALL = list(range(8))


@pytest.mark.parametrize(
    ("call", "size", "within", "between"),
    [
        (Call("all_reduce", "0", ALL, shapes=[[80]]), 320, 420, 140),
        (Call("all_gather", "0", ALL, shapes=[[10]]), 320, 210, 70),
        (Call("reduce_scatter", "1", ALL[:4], shapes=[[80]]), 320, 240, 0),
        (Call("all_reduce", "2", [0, 4], shapes=[[80]]), 320, 0, 320),
        (Call("all_to_all", "0", ALL, shapes=[[80]], sends=[10] * 8), 320, 120, 160),
        (Call("send", "0", ALL, shapes=[[80]], peer=4), 320, 0, 320),
        (Call("barrier", "0", ALL), 0, 0, 0),
    ],
)
def test_bytes_are_split_between_links_inside_and_between_two_nodes(call, size, within, between):
    traffic = Traffic(rank=0, local_size=4)
    traffic.add(call, itemsize=4)
    traffic.add(call, itemsize=4)

    assert [row[2:] for row in traffic.rows()] == [[2, 2 * size, 2 * within, 2 * between]]
