"""The verdict on a resumed run, from records that are made by hand."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from shardcheck.oracle import schedules
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.record import whole_parts
from shardcheck.oracle.snapshot import Part, StateKey
from shardcheck.protocol.resume import BatchDigest, NextStep, Saving
from shardcheck.resume import generators
from shardcheck.resume.comparison import RecordedSteps
from shardcheck.resume.judging import judge
from shardcheck.resume.record import Schedule, StepRecord

QUEUE = StateKey(Part.BUFFER, "queue")


def run(rate=0.1, ranks=2, gradient=1.0, update=0.9, digest="a", start=1, **more):
    def record():
        moments = {"start": 1.0, "gradients": gradient, "updated": update}
        parts = {at: whole_parts({"w": torch.full([4], value)}) for at, value in moments.items()}
        return StepRecord({"w": torch.Size([4])}, settings={"w": {"lr": rate}}, **parts, **more)

    def pause(rate, digest):
        batch = BatchDigest([digest], rows=[hash(digest)], indices=[0, 1])
        return dict.fromkeys(range(ranks), NextStep(Saving.NOTHING, batch, rate, [], 4, True))

    pauses = [*[pause(0.9, "x"), pause(0.5, "y")][: start - 1], pause(rate, digest)]
    return RecordedSteps(start, [{rank: record() for rank in range(ranks)}], pauses)


def faults(first=(), **resumed):
    return [each.kind for each in judge(run(start=3, **dict(first)), run(**resumed)).faults]


@pytest.mark.parametrize(
    ("resumed", "kinds"),
    [
        ({}, []),
        ({"rate": 0.9}, [Kind.SCHEDULE_RESTARTS]),
        ({"rate": 0.5}, [Kind.SCHEDULE_MISPLACED]),
        ({"rate": 0.7}, [Kind.LOST_SCHEDULER]),
        ({"gradient": math.nan}, [Kind.UNSAVED_STATE]),
        ({"gradient": math.inf}, [Kind.UNSAVED_STATE]),
        ({"update": 0.8}, [Kind.UNSAVED_STATE]),
        ({"rate": 0.2, "ranks": 4}, []),
        ({"rate": 0.2, "ranks": 4, "update": 0.8}, [Kind.DEPENDS_ON_THE_RANKS]),
    ],
)
def test_a_step_that_differs(resumed, kinds):
    assert faults(**resumed) == kinds


def test_a_near_miss_is_settled_by_the_noise_of_a_rerun():
    first, resumed = run(start=3), run(gradient=1.0001)

    assert judge(first, resumed).jitter
    assert not judge(first, resumed, [run(gradient=1.0002)]).faults
    twice_the_same = judge(first, resumed, [resumed, resumed])
    assert twice_the_same.faults and not twice_the_same.jitter


@pytest.mark.parametrize("values", [{}, {QUEUE: torch.ones(0)}], ids=["missing", "empty"])
@pytest.mark.parametrize(
    ("caches", "made", "kinds"),
    [(set(), 1.0, [Kind.LOST_STATE]), ({"queue"}, 1.0, []), ({"queue"}, 2.0, [Kind.UNSAVED_STATE])],
)
def test_a_buffer_is_a_cache_only_if_it_is_made_again(values, caches, made, kinds):
    first = {"values": {QUEUE: torch.ones(2)}, "buffers": {"queue": torch.ones(2)}}
    buffers = {"queue": torch.full([2], made)}

    assert faults(first | {"caches": caches}, values=values, buffers=buffers) == kinds


def schedule(make, steps):
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    scheduler = make(optimizer)
    for _ in range(steps):
        optimizer.step(), scheduler.step()
    optimizer.param_groups[0]["lr"], before = 0.1, scheduler.state_dict()
    rates = schedules.forecast(scheduler)
    assert (scheduler.state_dict(), optimizer.param_groups[0]["lr"]) == (before, 0.1)
    return {"schedules": [Schedule("S", rates, has_set_the_rate=True)]}


def in_sequence(optimizer):
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.parametrize(
    ("make", "is_lost"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 300), True),
        (in_sequence, True),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), False),
    ],
)
def test_a_new_scheduler_is_a_fault_if_its_later_rates_differ(make, is_lost):
    assert faults(schedule(make, 1), **schedule(make, 1)) == []
    assert faults(schedule(make, 1), **schedule(make, 0)) == [Kind.LOST_SCHEDULER] * is_lost


@pytest.mark.parametrize(("state", "is_late"), [("saved", True), ("seeded", False)])
def test_the_random_state_of_the_save_at_the_first_forward_came_too_late(state, is_late):
    saved = {"torch": {generators.digest("saved")}}
    first = run(start=3, generators={"torch": "drawn"}, drawn_before={"torch"}, at_the_save=saved)

    found = judge(first, run(generators={"torch": state}, digest="augmented otherwise"))

    kind = Kind.LATE_RANDOM_STATE if is_late else Kind.LOST_RANDOM_STATE
    assert (found.random.kind, found.random.is_fault, found.faults) == (kind, is_late, [])
