"""Verdicts from made-up observations. No process is started."""

import ast
import cProfile
import random
import site

import pytest

from shardcheck.protocol.journal import (
    Call,
    GaveUp,
    Issued,
    Refused,
    Resumed,
    Threads,
    Waiting,
    encode,
)
from shardcheck.protocol.messages import InlineSnapshot, Report
from shardcheck.verdict import stacks
from shardcheck.verdict.judge import judge
from shardcheck.verdict.matching import Matcher
from shardcheck.verdict.phase import Phase, RankState


class Ranks:
    """Plays the ranks' part in one phase."""

    def __init__(self, size=2):
        self.phase = Phase([RankState() for _ in range(size)], Matcher(), timeout=5)
        self._number = 0

    def write(self, rank, *events):
        self.phase.matcher.read(rank, b"".join(map(encode, events)).decode())

    def call(self, rank, op="barrier", waits=True, threads=0, members=None, **fields):
        members = members or list(range(len(self.phase.ranks)))
        fields = {"contract": "pair" if op in ("send", "recv") else op, **fields}
        call = Call(op, str(members), members, where=f"t.py:{10 + rank}", **fields)
        self._number += 1
        self.write(rank, Issued(self._number, call), *[Waiting(self._number, threads)] * waits)
        return self._number

    def report(self, rank, outcome="passed", message="", where="", **fields):
        self.phase.reported(rank, Report(outcome, message, where, **fields))

    def finish(self):
        for rank in self.phase.working():
            self.report(rank)
        return judge(self.phase)


def dump(*frames):
    """As `faulthandler` writes it, innermost first."""
    lines = [f'  File "{path}", line {line} in f' for path, line in reversed(frames)]
    return "\n".join(["Current thread 0x01 (most recent call first):", *lines])


@pytest.mark.parametrize("seed", range(20))
def test_calls_that_all_ranks_make_pass_however_they_interleave(seed):
    chance, ranks = random.Random(seed), Ranks(4)
    programs = {rank: [] for rank in range(4)}
    for _ in range(30):
        one, other, *_ = members = chance.sample(range(4), chance.randint(2, 4))
        if chance.random() < 0.3:
            tag = chance.randrange(2)
            programs[one].append({"op": "send", "peer": other, "tag": tag})
            programs[other].append({"op": "recv", "peer": one, "tag": tag})
        else:
            call = {"op": chance.choice(["all_reduce", "broadcast"]), "members": sorted(members)}
            for rank in members:
                programs[rank].append(call)

    while left := [rank for rank, program in programs.items() if program]:
        ranks.call(rank := chance.choice(left), waits=False, **programs[rank].pop(0))
        assert not ranks.phase.stall()

    assert ranks.finish().outcome == "passed" and ranks.phase.matcher.completed == 30


def test_different_collectives_name_each_ranks_call_and_line():
    ranks = Ranks(3)
    for rank, op in enumerate(["all_reduce", "broadcast", "all_reduce"]):
        ranks.call(rank, op)

    assert judge(ranks.phase).text.splitlines()[:3] == [
        "ranks entered different collectives: all_reduce and broadcast, in the group of ranks 0-2",
        "  rank 0  all_reduce()  at t.py:10",
        "  rank 1  broadcast()   at t.py:11",
    ]


@pytest.mark.parametrize(("received", "outcome"), [([3, 4], "failed"), ([2, 4], "passed")])
def test_what_one_rank_sends_in_an_all_to_all_the_other_must_expect(received, outcome):
    ranks = Ranks()
    ranks.call(0, "all_to_all", sends=[1, 2], receives=[1, 3])
    ranks.call(1, "all_to_all", sends=[3, 4], receives=received)

    assert ranks.finish().outcome == outcome


def test_a_mismatch_outranks_the_crash_and_the_exception_that_it_causes():
    ranks = Ranks()
    ranks.call(0, "all_reduce", contract="2 elements")
    ranks.call(1, "all_reduce", contract="3 elements")
    ranks.phase.exited(1, "was killed by SIGABRT", "")
    ranks.report(0, "failed", "Connection closed by peer", "t.py:10")

    verdict = judge(ranks.phase)

    assert verdict.message.startswith("ranks entered all_reduce with arguments that do not match")
    assert verdict.evidence[-2:] == [
        "then rank 1 was killed by SIGABRT",
        "then rank 0 lost the connection, at t.py:10",
    ]


def test_a_crash_outranks_an_exception_that_was_heard_of_first():
    ranks = Ranks()
    ranks.call(1, "all_reduce", waits=False)
    ranks.report(0, "failed", "Connection reset by peer", "t.py:3")
    ranks.phase.exited(1, "was killed by SIGKILL", "")

    assert judge(ranks.phase).text.splitlines()[:2] == [
        "rank 1 of 2 was killed by SIGKILL",
        "it left no Python stack; its last collective was all_reduce() at t.py:11",
    ]


def test_the_first_exception_is_the_cause_and_equal_ones_are_shown_once():
    ranks = Ranks(4)
    ranks.report(2, "failed", "KeyError: <a at 0x1f>", "t.py:5", traceback="first")
    ranks.report(0, "failed", "KeyError: <a at 0x2e>", "t.py:5", traceback="again")
    ranks.report(1, "failed", "OSError", "t.py:7", traceback="other")
    ranks.call(3)

    verdict = judge(ranks.phase)

    assert verdict.raising_rank == 2 and verdict.text.splitlines() == [
        "ranks 0, 2 of 4 failed first, at t.py:5: KeyError: <a at 0x1f>",
        "first",
        "rank 1 also failed, at t.py:7: OSError",
        "other",
        "rank 3 stopped while waiting for ranks 0-2 in barrier(), at t.py:13",
    ]


def test_waiting_for_a_working_rank_is_fine_and_for_a_finished_one_is_not():
    ranks = Ranks()
    ranks.call(1)
    assert not ranks.phase.stall()

    ranks.report(0)

    assert ranks.phase.stall()
    assert (
        judge(ranks.phase).message == "rank 0 finished while rank 1 waited in barrier, at t.py:11"
    )


@pytest.mark.parametrize(("owner", "outcome"), [("test", "failed"), ("fixture", "passed")])
def test_only_what_a_later_phase_may_answer_can_stay_unmatched(owner, outcome):
    ranks = Ranks()
    ranks.phase.may_stay_unmatched = ("fixture",)
    ranks.call(0, "recv", waits=False, peer=1, owner=owner)

    assert ranks.finish().outcome == outcome


@pytest.mark.parametrize(("timeout", "stalls"), [(1, False), (1800, True)])
def test_a_wait_whose_own_time_out_comes_first_is_left_to_it(timeout, stalls):
    ranks = Ranks()
    number = ranks.call(0, timeout=timeout)
    ranks.report(1)
    assert bool(ranks.phase.stall()) == stalls

    ranks.write(0, GaveUp(number))

    assert ranks.finish().outcome == "passed" and ranks.phase.matcher.library_raised


@pytest.mark.parametrize(
    ("shape", "outcome"),
    [([3, 2], "failed"), ([6], "passed"), ([1, 2, 3], "passed"), ([6, 1], "passed")],
)
def test_shapes_must_be_equal_unless_one_is_flat(shape, outcome):
    ranks = Ranks(3)
    for rank, own in enumerate([[6], [2, 3], shape]):
        ranks.call(rank, "broadcast", layouts=[own])

    assert ranks.finish().outcome == outcome


def test_a_receive_from_any_source_takes_a_send_that_fits_if_there_is_one():
    ranks = Ranks(3)
    ranks.call(0, "recv", contract="3 elements")
    ranks.call(1, "send", peer=0, contract="2 elements")
    assert ranks.phase.matcher.mismatch().keys() == {0, 1}

    ranks.call(2, "send", peer=0, contract="3 elements")
    ranks.call(0, "recv", contract="2 elements")

    assert ranks.finish().outcome == "passed"


def test_matching_does_a_bounded_amount_of_work_for_each_call():
    def steps(receives):
        ranks, profile = Ranks(), cProfile.Profile()
        with profile:
            for tag in range(receives):
                ranks.call(0, "recv", tag=tag)
            for tag in range(receives):
                ranks.call(1, "send", peer=0, tag=tag)
                assert not ranks.phase.matcher.mismatch()
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(400) < 4.2 * steps(100)


def test_a_refused_call_needs_no_partner():
    ranks = Ranks()
    ranks.write(0, Refused(ranks.call(0, waits=False)))

    assert ranks.finish().outcome == "passed"


def test_a_cycle_is_named_without_the_ranks_that_wait_behind_it():
    ranks = Ranks(4)
    for rank, peer in enumerate([1, 2, 3, 1]):
        ranks.call(rank, "recv", peer=peer)

    assert judge(ranks.phase).message.endswith("cycle, rank 1 -> rank 2 -> rank 3 -> rank 1")


@pytest.mark.parametrize("escape", ["none", "thread", "later_thread", "resumed", "callback"])
def test_a_cycle_is_a_deadlock_only_if_every_rank_in_it_is_blocked(escape):
    ranks = Ranks(3)
    if escape == "callback":
        ranks.call(1, waits=False, members=[1, 2])
    ranks.call(0, "recv", peer=1)
    number = ranks.call(1, "recv", peer=0, threads=int(escape == "thread"))
    ranks.write(
        1, *{"resumed": [Resumed(number)], "later_thread": [Threads(number, 1)]}.get(escape, ())
    )

    assert bool(ranks.phase.stall()) == (escape == "none")


def test_a_receive_from_any_source_is_hopeless_only_once_all_are_gone():
    ranks = Ranks(3)
    ranks.call(0, "recv")
    ranks.report(1)
    assert not ranks.phase.stall()

    ranks.report(2)

    assert ranks.phase.stall()


def test_a_time_out_blames_the_rank_that_waits_for_nobody():
    ranks = Ranks(3)
    for rank in (0, 1):
        ranks.call(rank)
    for state, line in zip(ranks.phase.ranks, (1, 2, 3), strict=True):
        state.stack = dump(("/project/t.py", line))

    message = judge(ranks.phase).message

    assert message == "timed out after 5 s: rank 2 still running, at /project/t.py:3"


@pytest.mark.parametrize(
    ("outcomes", "outcome"),
    [
        (["passed", "passed"], "passed"),
        (["skipped", "skipped"], "skipped"),
        (["passed", "skipped"], "failed"),
        (["passed", "xfailed"], "xfailed"),
        (["xfailed", "failed"], "failed"),
        (["xpassed_strict", "xpassed_strict"], "xpassed_strict"),
        (["failed", "uncollected"], "uncollected"),
    ],
)
def test_the_ranks_outcomes_become_one(outcomes, outcome):
    ranks = Ranks()
    for rank, own in enumerate(outcomes):
        ranks.report(rank, own, "why")

    assert judge(ranks.phase).outcome == outcome


@pytest.mark.parametrize(("second", "outcome"), [("a", "passed"), ("b", "failed")])
def test_ranks_must_agree_on_a_snapshot(second, outcome):
    ranks = Ranks()
    for rank, actual in enumerate(["a", second]):
        ranks.report(rank, snapshots=[InlineSnapshot("t.py", 4, actual, "old")])

    assert judge(ranks.phase).outcome == outcome


@pytest.mark.parametrize("folder", ["/p", "/p/shardcheck", "/p/shardcheck/rank", "/p/pluggy"])
def test_the_users_line_is_found_whatever_their_folder_is_called(folder):
    packages = site.getsitepackages()[0]
    stack = dump(
        (f"{packages}/_pytest/python.py", 1),
        (f"{folder}/t.py", 2),
        (stacks.__file__, 3),
        (f"{packages}/torch/nn/module.py", 4),
        (ast.__file__, 5),
    )

    assert stacks.innermost(stack) == f"{folder}/t.py:2"
    assert stacks.render(stack)[0] == f"  {folder}/t.py:2: in f"


def test_what_the_backend_lacks_skips_every_rank_but_hides_no_failure():
    def verdict(*other):
        ranks = Ranks()
        ranks.report(1, "skipped", "no graphs", skips_all=True)
        ranks.report(0, *other)
        return judge(ranks.phase).outcome

    assert verdict("passed") == verdict("failed", "Connection closed by peer") == "skipped"
    assert verdict("failed", "assert 1 == 2") == "failed"


@pytest.mark.parametrize(("idle", "outcome"), [(True, "skipped"), (False, "failed")])
def test_a_rank_that_had_no_part_has_no_opinion_on_skipping(idle, outcome):
    ranks = Ranks()
    ranks.report(0, "skipped", "not here")
    ranks.report(1, idle=idle)

    assert judge(ranks.phase).outcome == outcome


def test_a_lost_connection_is_not_the_first_failure_even_if_it_is_reported_first():
    ranks = Ranks()
    ranks.report(0, "failed", "Connection reset by peer")
    ranks.report(1, "failed", "assert 1 == 2")

    assert judge(ranks.phase).message == "rank 1 of 2 failed first: assert 1 == 2"
