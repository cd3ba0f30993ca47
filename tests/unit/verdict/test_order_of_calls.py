"""What follows from the order of calls alone: cycles on devices, and crossed collectives."""

import pytest

from shardcheck.protocol.journal import Call, Issued, Refused, Stalled, encode
from shardcheck.verdict import waits
from shardcheck.verdict.matching import Matcher


def matcher_of(*journals):
    matcher = Matcher()
    for rank, events in enumerate(journals):
        numbered = (Issued(n, e) if isinstance(e, Call) else e for n, e in enumerate(events))
        matcher.read(rank, b"".join(map(encode, numbered)).decode())
    return matcher


def on(group, *after):
    return Call("all_reduce", group, [0, 1], after=list(after))


def test_only_calls_that_wait_for_each_other_form_a_cycle():
    assert len(matcher_of([on("a"), on("b", 0)], [on("b"), on("a", 0)]).cycle_on_devices()) == 2
    assert not matcher_of([on("a"), on("b", 0)], [on("b"), on("a")]).fault()
    assert not matcher_of([on("a"), on("b", 0)], [on("a"), on("b", 0)]).fault()


def test_a_call_that_was_refused_holds_up_nothing():
    matcher = matcher_of([on("a"), Refused(0), on("b", 0)], [on("b"), Stalled([0])])

    assert matcher.pending() == []


def test_a_long_backlog_ends_once_its_first_call_can():
    backlog = [on("b", n) for n in range(5000)]
    matcher = matcher_of([on("a"), *backlog, Stalled([5000])], [on("b") for _ in backlog])
    assert [(wait.rank, wait.call.group, wait.blocked) for wait in matcher.pending()] == [
        (0, "a", True)
    ]

    matcher.read(1, encode(Issued(5000, on("a"))).decode())

    assert matcher.pending() == [] and not matcher.fault()


@pytest.mark.parametrize(
    ("stall", "partner", "stuck"),
    [
        (Stalled([0]), on("b"), 2),
        (Stalled([]), on("b"), 0),
        (Stalled([0], threads=1), on("b"), 0),
    ],
)
def test_hosts_that_stand_behind_each_others_calls_are_deadlocked(stall, partner, stuck):
    matcher = matcher_of([on("a"), stall], [partner, Stalled([0])])

    assert len(waits.deadlocked(matcher.pending(), set())) == stuck


def test_a_rank_waits_behind_a_call_whose_partner_cannot_start():
    matcher = matcher_of([on("a"), on("b", 0), Stalled([1])], [on("b"), Stalled([0])])

    stuck = waits.deadlocked(matcher.pending(), set())

    assert [(wait.call.group, wait.missing) for wait in stuck] == [("a", {1}), ("b", {0})]


SOURCE = """\
all_reduce(total)
all_reduce(count)
all_reduce(count)  # A copy.
all_reduce(total)
if turn == rank:
    all_reduce(own)
else:
    all_reduce(zeros)
all_reduce(
    first)
all_reduce(
    second)
"""


@pytest.mark.parametrize(
    ("ours", "theirs", "is_crossed"),
    [
        ([1, 2], [2, 1], True),
        ([1, 2], [3, 4], True),
        ([1, 6, 2], [2, 6, 1], True),
        ([9, 11], [11, 9], True),
        ([1, 2], [4, 3], False),
        ([1, 1], [2, 2], False),
        ([6, 8], [8, 6], False),
    ],
)
def test_two_lines_in_opposite_orders_are_crossed(tmp_path, ours, theirs, is_crossed):
    (path := tmp_path / "train.py").write_text(SOURCE)
    journals = [
        [Call("all_reduce", "", [0, 1], where=f"{path}:{n}") for n in lines]
        for lines in (ours, theirs)
    ]

    assert bool(matcher_of(*journals).crossed()) == is_crossed


def test_ranks_may_take_turns_as_the_root(tmp_path):
    (path := tmp_path / "train.py").write_text(SOURCE)

    def turns(*lines):
        return [
            Call("broadcast", "", [0, 1], contract=f"root={root}", where=f"{path}:{n}")
            for root, n in enumerate(lines)
        ]

    assert not matcher_of(turns(1, 2), turns(2, 1)).crossed()
