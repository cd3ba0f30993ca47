import math

from shardcheck.protocol.journal import Call
from shardcheck.verdict import waits
from shardcheck.verdict.matching import Pending


def wait(rank, *missing, op="barrier", blocked=True):
    return Pending(rank, frozenset(missing), Call(op, "0", []), True, blocked, math.inf)


def ranks(pending):
    return sorted(each.rank for each in pending)


def test_those_in_a_cycle_or_behind_it_are_deadlocked():
    pending = [wait(0, 1), wait(1, 0), wait(2, 1), wait(3, 4)]

    assert ranks(waits.deadlocked(pending, gone=set())) == [0, 1, 2]
    assert ranks(waits.cycle(pending)) == [0, 1]


def test_another_thread_may_still_end_a_cycle():
    assert waits.deadlocked([wait(0, 1), wait(1, 0, blocked=False)], gone=set()) == []


def test_a_receive_from_any_source_needs_all_of_them_gone():
    pending = [wait(0, 1, 2, op="recv"), wait(3, 1, 2)]

    assert ranks(waits.unmatchable(pending, gone={1})) == [3]
    assert ranks(waits.unmatchable(pending, gone={1, 2})) == [0, 3]
