from dataclasses import replace

import pytest

from shardcheck.dry_run.report import DryRunResult, conclude
from shardcheck.protocol.dry_run import Usage

GIB = 2**30
USAGE = Usage(3, GIB, GIB, "in step 2", {"parameters": GIB}, [], "", [], [], 10, [], [])


def outcome_of(capacity=None, **changes):
    usages = {0: replace(USAGE, peak=0), 7: replace(USAGE, **changes)}
    return conclude(DryRunResult(8, 8, {0: "the first", 7: "the last"}, usages, capacity, {}))


def test_the_fullest_rank_comes_first_and_the_others_where_they_differ():
    [memory] = outcome_of().lists["peak memory"]

    assert memory.startswith("1.00 GiB (1,073,741,824 bytes) on rank 7, in step 2\n")
    assert "the peak of rank 0: 0 B" in memory


@pytest.mark.parametrize(
    ("changes", "verdict", "text"),
    [
        ({}, "passed", "Numbers were not checked"),
        ({"overflow": "at t.py:3"}, "failed", "rank 7 would run out of the 1.00 GiB"),
        ({"overflow": "at t.py:3", "bounds": ["aten::nonzero"]}, "skipped", "may run out"),
        ({"peak": 0}, "skipped", "nothing on the device"),
    ],
)
def test_only_a_certain_overflow_fails_and_an_empty_run_is_no_pass(changes, verdict, text):
    outcome = outcome_of(GIB, **changes)

    assert (outcome.outcome, text in outcome.text) == (verdict, True)


def test_a_cache_that_would_not_fit_is_noted():
    assert "expandable_segments" in outcome_of(GIB, reserved=2 * GIB).lists["note"][0]
    assert outcome_of(GIB).lists["note"] == []


def test_expandable_segments_are_not_advised_to_a_job_that_has_them():
    [note] = outcome_of(GIB, reserved=2 * GIB, has_expandable_segments=True).lists["note"]

    assert "would not fit" in note and "expandable_segments" not in note
