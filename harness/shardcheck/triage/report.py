"""What the ranks of a checked run have sent, and how that reads."""

import time
from dataclasses import dataclass, field

from shardcheck.protocol.messages import Message
from shardcheck.protocol.triage import Checked, Finding
from shardcheck.protocol.wording import count, first_line, some
from shardcheck.verdict.phase import Phase

MARK = "A reproduction, written by triage"
"""At the start of each, so that only our own files are replaced."""


@dataclass
class TriageEvidence:
    """What each rank of a checked run has reported."""

    findings: dict[int, Finding] = field(default_factory=dict)
    checked: dict[int, Checked] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)
    """The ranks that died, or had long been silent when the run timed out."""
    _heard: dict[int, float] = field(default_factory=dict)

    def take(self, rank: int, message: Message) -> None:
        if isinstance(message, Finding):
            self.findings[rank], self._heard[rank] = message, time.monotonic()
        elif isinstance(message, Checked):
            self.checked[rank] = message

    def note_the_end(self, phase: Phase) -> None:
        since = time.monotonic() - phase.seconds / 2
        self.lost |= {rank for rank, state in enumerate(phase.ranks) if state.exit}
        self.lost |= {
            rank for rank, then in self._heard.items() if phase.timed_out and then < since
        }

    def first(self, failure: str) -> tuple[int, Finding] | None:
        """An error counts only if it is in the run's `failure`, as a program may expect one."""

        def counts(rank: int, finding: Finding) -> bool:
            if finding.fault == "raises":
                return finding.error.partition(": ")[2][:60] in failure and bool(failure)
            return bool(finding.operator) and (finding.fault == "is wrong" or rank in self.lost)

        def order(found: tuple[int, Finding]) -> tuple[bool, bool, int]:
            """A collective also fails on the ranks whose peer has."""
            rank, finding = found
            is_induced = finding.operator.startswith("c10d.") and finding.fault != "is wrong"
            return is_induced, not finding.shrunk, rank

        return min(
            (each for each in self.findings.items() if counts(*each)), key=order, default=None
        )

    def nothing_found(self, meaning: str, cut_short: str = "") -> list[str]:
        """`cut_short` is the error of a checked run that did not end as the first one did."""
        ranks = self.checked.values()
        operators = count(sum(rank.operators for rank in ranks), "operator")
        collectives = count(sum(rank.collectives for rank in ranks), "collective")
        once = dict.fromkeys(text for rank in ranks for text in rank.unrepeated)
        checked = f"{operators} and {collectives} checked against the host"
        verdict = "no operator is wrong twice" if once else "every operator is right"
        lines = [f"triage: {verdict}, of {checked}", f"  {meaning}"]
        if cut_short or not any(rank.operators or rank.collectives for rank in ranks):
            lines = [f"triage: not finished. Nothing was wrong in the {checked}"]
            lines += [f"  and then: {first_line(cut_short)}"] if cut_short else []
        lines += [f"  wrong once, and never again on the same inputs: {text}" for text in once]
        unchecked: dict[str, list[str]] = {}
        for name, why in {n: why for rank in ranks for n, why in rank.unchecked.items()}.items():
            unchecked.setdefault(why, []).append(name)
        return lines + [f"  not checked ({why}): {some(names)}" for why, names in unchecked.items()]


def found(rank: int, finding: Finding) -> list[str]:
    seldom = ", in some calls only" if finding.is_intermittent else ""
    lines = [f"triage: {finding.cause}{seldom}: rank {rank}, at {finding.where}"]
    lines += [f"  {text}" for text in (finding.arguments, finding.error) if text]
    if finding.shrunk not in ("", finding.arguments):
        lines.append(f"  shrunk to: {finding.shrunk}")
    return lines
