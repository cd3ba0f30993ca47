"""Which samples a resumed run has read."""

import re

import pytest

from shardcheck.protocol.resume import BatchDigest
from shardcheck.resume import samples


def step(*indices, digest=None, **more):
    return {
        0: BatchDigest(
            digest or str(indices),
            "" if digest else str(indices[0]),
            list(indices),
            list(indices),
            **{"place": 1} | more,
        )
    }


@pytest.mark.parametrize(
    ("got", "is_random", "fault", "note"),
    [
        (step(4, 5), False, "", ""),
        (step(4, 5, digest="augmented"), True, "", "the same samples with other values"),
        (step(4, 5, digest="augmented"), False, "the same samples with other values", ""),
        (step(2, 3), True, "reads the batch of step 2\n.*set_epoch", ""),
        (step(6, 7), False, "reads the batch of step 4\n.*skips too much", ""),
        (step(7, 1, is_drawn=True), True, "", "draws other samples"),
        (step(7, 1, is_drawn=True, place=2), True, "is batch 2 of its loader, and was batch 1", ""),
        (step(0, 9, is_drawn=True), True, "reads the batch of step 1", ""),
        (step(7, 1), True, "reads other samples", ""),
    ],
)
def test_samples(got, is_random, fault, note):
    first = [step(0, 1), step(2, 3), step(4, 5), step(6, 7)]

    found = samples.compare(first, 3, [got], is_random)

    assert (bool(found.fault), bool(found.note)) == (bool(fault), bool(note))
    assert re.search(fault, found.fault) and note in found.note
