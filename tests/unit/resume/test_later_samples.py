import pytest

from shardcheck.oracle.kinds import Kind
from shardcheck.resume.samples import compare_to_the_end

SHUFFLED, UNSHUFFLED = list(range(1, 13)), [1, 2, 3, 4] * 3


@pytest.mark.parametrize(
    ("first", "resumed"),
    [
        (SHUFFLED, SHUFFLED[2:]),
        (UNSHUFFLED, UNSHUFFLED[2:]),
        (SHUFFLED, [3, 4, 21, 22, 23, 24, 2, 25]),
        ([1, 2, 3, 4, 15, 2, 3, 4], [3, 4, 1, 2, 3, 4]),
        (SHUFFLED, SHUFFLED[:10]),
        ([0] * 12, [0] * 10),
    ],
)
def test_the_same_order_and_a_new_one_pass(first, resumed):
    assert compare_to_the_end(first, 3, resumed) is None


@pytest.mark.parametrize(
    ("resumed", "kind", "text"),
    [
        ([3, 4, 1, 2, 3, 4], Kind.DATA_REPEATED, "step 5 reads the batch that step 1 read"),
        ([3, 4, 7, 8, 9, 10], Kind.DATA_SKIPPED, "step 5 reads the batch that step 7 read"),
    ],
)
def test_batches_of_other_steps_are_a_fault(resumed, kind, text):
    found = compare_to_the_end(SHUFFLED, 3, resumed)

    assert found.kind == kind and text in found.text
