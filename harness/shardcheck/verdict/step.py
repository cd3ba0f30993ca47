"""Everything observed while the ranks took one step: a start, a set-up, a call or a teardown."""

from dataclasses import dataclass, field

from shardcheck.protocol import Report
from shardcheck.verdict import waits
from shardcheck.verdict.ledger import Ledger, Pending


@dataclass
class RankState:
    report: Report | None = None
    exit: str = ""
    """How its process ended, if it did."""
    stack: str = ""
    stopped: bool = False
    output: dict[str, str] = field(default_factory=dict)


@dataclass
class Step:
    ranks: list[RankState]
    ledger: Ledger
    timeout: float
    settles: bool = True
    """Whether every collective must have found its partners by the end of this step."""
    absent: set[int] = field(default_factory=set)
    """Ranks that were killed in an earlier step."""
    troubled: list[int] = field(default_factory=list)
    """Ranks that failed or died, in the order that we heard of it."""
    timed_out: bool = False
    seconds: float = 0.0

    def reported(self, rank: int, report: Report) -> None:
        self.ranks[rank].report = report
        if report.outcome in ("failed", "xfailed", "uncollected"):
            self.troubled.append(rank)

    def exited(self, rank: int, how: str, stack: str) -> None:
        self.ranks[rank].exit, self.ranks[rank].stack = how, stack
        if rank not in self.troubled:
            self.troubled.append(rank)

    def reports(self) -> dict[int, Report]:
        return {rank: state.report for rank, state in enumerate(self.ranks) if state.report}

    def working(self) -> list[int]:
        ended = (state.report or state.exit for state in self.ranks)
        return [rank for rank, end in enumerate(ended) if not end and rank not in self.absent]

    def gone(self) -> set[int]:
        """Ranks that will issue no more collectives in this step."""
        lively = {rank for rank, report in self.reports().items() if report.threads}
        return set(range(len(self.ranks))) - {*self.working()} - (lively - {*self.troubled})

    def stuck(self) -> list[Pending]:
        return waits.in_vain(self.ledger.pending(), self.gone())

    def abandoned(self) -> list[Pending]:
        gone = self.gone() if self.working() else set(range(len(self.ranks)))
        return waits.abandoned(self.ledger.pending(), gone) if self.settles else []

    def all_wait_in_vain(self) -> bool:
        return {*self.working()} <= {wait.rank for wait in self.stuck()}

    def jam(self) -> object:
        """Something true, and equal from one look to the next, while the step cannot succeed."""
        return self.ledger.mismatch() or self.stuck() or self.abandoned()[:1]
