"""Which samples a resumed run has read."""

import pytest

from shardcheck.oracle.kinds import Kind
from shardcheck.protocol.resume import BatchDigest
from shardcheck.resume import samples


def step(*indices, digest=None, **more):
    digests = [digest] if digest else list(map(str, indices))
    return {0: BatchDigest(digests, list(indices), list(indices), **{"place": 1} | more)}


FIRST = [step(0, 1), step(2, 3), step(4, 5), step(6, 7)]


@pytest.mark.parametrize(
    ("got", "is_random", "kind", "is_fault"),
    [
        (step(4, 5, digest="augmented"), True, Kind.OTHER_SAMPLES, False),
        (step(4, 5, digest="augmented"), False, Kind.OTHER_VALUES, True),
        (step(2, 3), True, Kind.EPOCH_REPEATED, True),
        (step(6, 7), False, Kind.DATA_SKIPPED, True),
        (step(7, 1, is_drawn=True), True, Kind.OTHER_SAMPLES, False),
        (step(7, 1, is_drawn=True, place=2), True, Kind.OTHER_SAMPLES, True),
        (step(0, 9, is_drawn=True), True, Kind.EPOCH_REPEATED, True),
        (step(7, 1), True, Kind.OTHER_SAMPLES, True),
    ],
)
def test_other_samples(got, is_random, kind, is_fault):
    equal_steps, found = samples.compare(FIRST, 3, [got], is_random)

    assert (equal_steps, found.kind, found.is_fault) == (0, kind, is_fault)


@pytest.mark.parametrize("got", [step(4, 5), step(9, 9, 4, 5)], ids=["plain", "after a mock batch"])
def test_the_same_samples(got):
    assert samples.compare(FIRST, 3, [got], False) == (1, None)
