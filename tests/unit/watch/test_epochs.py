import pytest

from shardcheck.protocol.scripts import Epoch
from shardcheck.watch.epochs import EpochCheck


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        (range(0, 20, 2), range(1, 20, 2), None),
        (range(0, 18, 2), range(1, 19, 2), None),
        (range(12), range(6, 20), "6 of the 20 samples of the loader at t.py:1 are read twice"),
        (range(5), range(5, 10), "10 of the 20 samples of the loader at t.py:1 are never read"),
    ],
)
def test_ranks_must_share_out_an_epoch_up_to_a_last_batch(first, second, warning):
    check, found = EpochCheck(2), []
    for rank, indices in enumerate((first, second)):
        found += check.take(rank, Epoch("t.py:1", 20, 2, True, [*indices], [0.0] * len(indices)))

    assert [warning in text for text in found] == ([True] if warning else [])
