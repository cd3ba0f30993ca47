from dataclasses import replace

import pytest

from shardcheck.dry_run.report import DryRunResult, conclude
from shardcheck.oracle.outcome import Status
from shardcheck.protocol.dry_run import Growth, Usage
from shardcheck.protocol.scripts import Heading

GIB = 2**30
USAGE = Usage(3, GIB, GIB, "in step 2", {"parameters": GIB}, [], "", [], [], 10)


def outcome_of(capacity=None, **changes):
    usages = {0: replace(USAGE, peak=0), 7: replace(USAGE, **changes)}
    return conclude(DryRunResult(8, 8, {0: "the first", 7: "the last"}, usages, capacity, {}))


def test_the_fullest_rank_comes_first_and_the_others_where_they_differ():
    [memory] = outcome_of()[Heading.PEAK_MEMORY]

    assert memory.startswith("1.00 GiB (1,073,741,824 bytes) on rank 7, in step 2\n")
    assert "the peak of rank 0: 0 B" in memory


@pytest.mark.parametrize(
    ("changes", "verdict", "text"),
    [
        ({}, Status.PASSED, "Numbers were not checked"),
        ({"overflow": "at t.py:3"}, Status.FAILED, "rank 7 would run out of the 1.00 GiB"),
        ({"overflow": "at t.py:3", "bounds": ["aten::nonzero"]}, Status.NOT_CHECKED, "may run out"),
        ({"overflow": "at t.py:3", "unpredicted": ["x"]}, Status.NOT_CHECKED, "might undo"),
        ({"growth": Growth(GIB, "t.py:1", "t.py:2", 3)}, Status.FAILED, "run out in step 3"),
        ({"growth": Growth(GIB, "t.py:1", "t.py:2", 4)}, Status.PASSED, "to spare"),
        ({"peak": 0}, Status.NOT_CHECKED, "nothing on the device"),
    ],
)
def test_only_a_certain_overflow_fails_and_an_empty_run_is_no_pass(changes, verdict, text):
    outcome = outcome_of(GIB, **changes)

    assert (outcome.status, text in outcome.text) == (verdict, True)


def test_a_pass_says_how_much_room_is_left_beside_the_context():
    outcome = outcome_of(4 * GIB, needed=2 * GIB, beside={"CUDA's context": GIB // 2})

    assert "with 1.50 GiB to spare" in outcome.text
    assert outcome[Heading.DEVICE_MEMORY][0].startswith("a card must have 2.50 GiB")


@pytest.mark.parametrize("has_them", [False, True])
def test_expandable_segments_are_advised_only_to_a_job_without_them(has_them):
    outcome = outcome_of(2 * GIB, overflow="at t.py:3", has_expandable_segments=has_them)

    assert ("expandable_segments" in outcome.text) != has_them


def test_every_warning_is_printed():
    notes = {Heading.WARNING: ["a race", "another race"]}

    outcome = conclude(DryRunResult(1, 1, {0: "the first"}, {0: USAGE}, None, notes))

    assert str(outcome).endswith("warning: a race\nshardcheck: warning: another race\n")
