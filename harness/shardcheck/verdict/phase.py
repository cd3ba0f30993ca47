"""Everything observed while the ranks ran one phase: a start, a set-up, a call or a teardown."""

import math
import re
from dataclasses import dataclass, field

from shardcheck.protocol.journal import Owner
from shardcheck.protocol.messages import Poisoned, Report
from shardcheck.verdict import stacks, waits
from shardcheck.verdict.asserts import is_device_assert
from shardcheck.verdict.matching import Matcher, Pending

FAILURES = ("failed", "xfailed", "uncollected", "unstarted")
"""The outcomes after which a pool is not trusted."""
_INDUCED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def lost_its_peer(report: Report) -> bool:
    return bool(_INDUCED.search(report.message))


@dataclass
class RankState:
    """What is known of one rank in this phase."""

    report: Report | None = None
    exit: str = ""
    """How its process ended, if it did."""
    poisoned: Poisoned | None = None
    stack: str = ""
    stopped: bool = False
    output: dict[str, str] = field(default_factory=dict)


@dataclass
class Phase:
    """What the ranks have reported so far, and which of their collectives are unmatched."""

    ranks: list[RankState]
    matcher: Matcher
    timeout: float
    may_stay_unmatched: tuple[Owner, ...] = ()
    """Whose calls a later phase may still answer."""
    absent: set[int] = field(default_factory=set)
    """Ranks that were killed in an earlier phase, or that a dry run leaves out."""
    failed_ranks: list[int] = field(default_factory=list)
    """Ranks that failed or died, in the order that we heard of it."""
    patience: float = math.inf
    """A collective whose own time-out is longer than this is not expected to reach it."""
    timed_out: bool = False
    seconds: float = 0.0

    def reported(self, rank: int, report: Report) -> None:
        self.ranks[rank].report = report
        if report.outcome in FAILURES:
            self.failed_ranks.append(rank)

    def exited(self, rank: int, how: str, stack: str) -> None:
        self.ranks[rank].exit, self.ranks[rank].stack = how, stack
        if rank not in self.failed_ranks:
            self.failed_ranks.append(rank)

    def reports(self) -> dict[int, Report]:
        return {rank: state.report for rank, state in enumerate(self.ranks) if state.report}

    def working(self) -> list[int]:
        ended = (state.report or state.exit for state in self.ranks)
        return [rank for rank, end in enumerate(ended) if not end and rank not in self.absent]

    def gone(self) -> set[int]:
        """Ranks that will issue no more collectives in this phase."""
        with_threads = {rank for rank, report in self.reports().items() if report.threads}
        return (
            set(range(len(self.ranks))) - {*self.working()} - (with_threads - {*self.failed_ranks})
        )

    def deadlocked(self) -> list[Pending]:
        return waits.deadlocked(self._untimed(), self.gone())

    def unmatchable(self) -> list[Pending]:
        gone = self.gone() if self.working() else set(range(len(self.ranks)))
        due = [call for call in self._untimed() if call.call.owner not in self.may_stay_unmatched]
        return waits.unmatchable(due, gone)

    def _untimed(self) -> list[Pending]:
        """Returns the pending calls, less those whose own time-out comes before the test's.

        The test may be expecting that time-out.
        """
        working, soon = self.working(), min(self.timeout, self.patience)
        pending = self.matcher.pending()
        return [call for call in pending if call.timeout >= soon or call.rank not in working]

    def has_only_expected_failures(self) -> bool:
        reports = (self.ranks[rank].report for rank in self.failed_ranks)
        return all(report and report.outcome == "xfailed" for report in reports)

    def poisoned(self) -> dict[int, Poisoned]:
        """The ranks that met a device-side assert. One may have died before Python saw it."""
        found = {}
        for rank in self.failed_ranks:
            state = self.ranks[rank]
            if state.poisoned:
                found[rank] = state.poisoned
            elif state.report and is_device_assert(state.report.message):
                found[rank] = Poisoned(state.report.message, state.report.where)
            elif state.exit and is_device_assert("".join(state.output.values())):
                found[rank] = Poisoned(f"it {state.exit}", stacks.innermost(state.stack))
        return found

    def has_only_induced_failures(self) -> bool:
        reports = (self.ranks[rank].report for rank in self.failed_ranks)
        return all(report and lost_its_peer(report) for report in reports)

    def all_are_deadlocked(self) -> bool:
        return {*self.working()} <= {wait.rank for wait in self.deadlocked()}

    def stall(self) -> object:
        """Something true, and equal from one look to the next, while the phase cannot succeed."""
        return self.matcher.fault() or self.deadlocked() or self.unmatchable()[:1]
