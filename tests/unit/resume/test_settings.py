from types import SimpleNamespace

import pytest

from shardcheck.resume import settings
from shardcheck.resume.comparison import RecordedSteps, StepComparison
from shardcheck.resume.record import StepRecord


def found_with(rate, ranks):
    def run(rate, ranks):
        records = {rank: StepRecord(settings={"w": {"lr": rate}}) for rank in range(ranks)}
        return RecordedSteps(3, [records], [{0: SimpleNamespace(rate=r)} for r in (0.9, 0.5, 0.1)])

    settings.compare(runs := StepComparison(run(0.1, 2), run(rate, ranks)))
    return runs.found


@pytest.mark.parametrize(
    ("rate", "cause"), [(0.9, "starts again"), (0.5, "lost its place"), (0.7, "was not restored")]
)
def test_another_learning_rate_is_traced_to_its_step(rate, cause):
    [fault] = found_with(rate, 2).faults

    assert cause in fault


def test_a_rate_that_grows_with_the_ranks_is_only_noted():
    found = found_with(0.2, 4)

    assert (found.faults, len(found.notes)) == ([], 1)
