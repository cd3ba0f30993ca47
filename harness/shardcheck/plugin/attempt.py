"""One try at one test on one pool: its phases, their verdicts, and its share of the time-out."""

from dataclasses import astuple
from pathlib import Path

import pytest

from shardcheck.plugin.forwarding import forward
from shardcheck.plugin.items import Notes
from shardcheck.plugin.sessions import PoolSession
from shardcheck.protocol.messages import Message, Report
from shardcheck.verdict.judge import Verdict, judge
from shardcheck.verdict.matching import Matcher

_FINALIZER_TIMEOUT = 0.7
"""Seconds for the surviving ranks of a broken pool to run their finalizers."""


class Attempt:
    """A rerun of the test is another."""

    def __init__(
        self, item: pytest.Item, session: PoolSession, timeout: float, logs: list[Path]
    ) -> None:
        self.item, self.session = item, session
        self.failed = False
        """Whether the pool has seen a failure, expected or not."""
        self.notes = Notes(leaks=[], snapshots=[])
        self._timeout, self._spent = timeout, 0.0
        self._logs = logs
        self._in_order = True
        session.pool.matcher = Matcher()

    def run(self, when: str, request: Message) -> Verdict:
        pool = self.session.pool
        self.failed, had_failed = True, self.failed  # Stays so if we are interrupted.
        self._in_order, was_in_order = False, self._in_order
        if had_failed:
            pool.matcher = Matcher()
        timeout = self._timeout if had_failed else self._timeout - self._spent
        phase = pool.run(request, timeout if was_in_order else _FINALIZER_TIMEOUT)
        phase.timeout, self._spent = self._timeout, self._spent + phase.seconds
        forward(self.item, when, phase, self._logs)
        verdict = judge(phase) if was_in_order else Verdict("passed")
        for report in phase.reports().values():
            self._note(report, keeps_snapshots=verdict.outcome != "failed" and was_in_order)
        if not was_in_order:
            return verdict  # Whatever happened follows from the failure.
        self.failed = had_failed or verdict.outcome in ("failed", "xfailed", "uncollected")
        self._in_order = len(phase.reports()) == pool.size and not (
            self.failed and (phase.matcher.pending() or phase.matcher.mismatch())
        )
        return Verdict("passed") if had_failed and verdict.raising_rank is None else verdict

    def _note(self, report: Report, keeps_snapshots: bool) -> None:
        notes = self.notes
        notes["leaks"] += [leak for leak in report.leaks if leak not in notes["leaks"]]
        notes["snapshots"] += map(astuple, report.snapshots if keeps_snapshots else ())
        if report.worst_error is not None:
            notes["worst_error"] = max(report.worst_error, notes.get("worst_error", 0.0))
        if report.tolerance_used is not None:
            notes["tolerance_used"] = max(report.tolerance_used, notes.get("tolerance_used", 0.0))


ATTEMPT = pytest.StashKey[Attempt]()
