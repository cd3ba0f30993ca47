"""One try at one test on one pool: its phases, their verdicts, and its share of the time-out."""

import math
from dataclasses import astuple
from pathlib import Path

import pytest

from shardcheck.launch.child_watch import ChildWatch
from shardcheck.plugin.forwarding import forward
from shardcheck.plugin.items import Notes
from shardcheck.plugin.sessions import PoolSession
from shardcheck.protocol.messages import Message, Report
from shardcheck.triage.report import TriageEvidence
from shardcheck.verdict.children import PATIENCE
from shardcheck.verdict.judge import Cause, Verdict, judge
from shardcheck.verdict.matching import Matcher
from shardcheck.verdict.phase import FAILURES, Phase

_FINALIZER_TIMEOUT = 0.7
"""Seconds for the surviving ranks of a broken pool to run their finalizers."""


class Attempt:
    """A rerun of the test is another."""

    def __init__(
        self,
        item: pytest.Item,
        session: PoolSession,
        timeout: float,
        logs: list[Path],
        evidence: TriageEvidence | None = None,
    ) -> None:
        """One that collects `evidence` only explains another, so pytest hears nothing of it."""
        self.item, self.session, self._evidence = item, session, evidence
        self.failed = False
        """Whether the pool has seen a failure, expected or not."""
        self.notes = Notes(leaks=[], snapshots=[])
        self._timeout, self._spent = timeout, 0.0
        self._logs = logs
        self._is_red = True
        self._is_own_error = False
        """Whether the failure was an exception, and left no process behind."""
        self._set_up_failed = self._is_poisoned = False
        self._is_cut_short = False
        """Whether some ranks died, or were killed as they waited."""
        self._has_stale_calls = False
        """Whether a surviving rank has issued a collective that will never complete."""
        session.pool.matcher.begin_test()

    @property
    def must_replace_ranks(self) -> bool:
        """pytest's own process goes on after a failure, and so does the rank that stands for it."""
        return self.failed and not (self.session.adopts == "plain" and self._is_own_error)

    @property
    def spoils_pool(self) -> bool:
        return bool(
            self.must_replace_ranks
            or self.notes["leaks"]
            or self.session.pool.matcher.library_raised
        )

    def run(self, when: str, request: Message) -> Verdict:
        self._is_ending = when == "teardown"
        if self.failed:
            return self._run_after_failure(when, request)
        # These stay so if we are interrupted.
        self.failed = self._is_cut_short = self._has_stale_calls = True
        self._is_own_error = False
        phase, verdict = self._run(when, request, self._timeout - self._spent)
        self.failed = verdict.outcome in FAILURES or _left_some_ranks_behind(phase, verdict)
        self._set_up_failed = self.failed and when == "setup"
        self._is_poisoned = bool(phase.poisoned())
        self._is_cut_short = len(phase.reports()) < len(phase.ranks)
        stale = [call for call in phase.matcher.pending() if call.call.owner == "test"]
        self._has_stale_calls = bool(phase.matcher.fault()) or any(
            call.rank in phase.reports() for call in stale
        )
        self._is_red = verdict.outcome != "xfailed"
        return verdict

    def _run_after_failure(self, when: str, request: Message) -> Verdict:
        """Runs a phase after a failure, and reports only what does not follow from that failure."""
        if self._is_poisoned:  # Whatever touches the device now fails, or never returns.
            self._run(when, request, _FINALIZER_TIMEOUT)
            return Verdict("passed")
        is_broken = self._is_cut_short or self._has_stale_calls
        if is_broken:
            self.session.pool.matcher = Matcher()
        hurries = self._has_stale_calls or (is_broken and self._is_red)
        phase, verdict = self._run(when, request, _FINALIZER_TIMEOUT if hurries else self._timeout)
        if is_broken:  # Any collective is bound to fail, and a stale one may hang the device.
            own = [Cause.EXCEPTION] if self._has_stale_calls else [Cause.EXCEPTION, Cause.CRASH]
            own += [] if hurries else [Cause.TIME_OUT]
            is_new = verdict.kind in own and not phase.matcher.last
        else:  # After a failed set-up, some ranks have fixtures to tear down that others lack.
            is_new = not self._set_up_failed or verdict.kind in (
                Cause.EXCEPTION,
                Cause.CRASH,
                Cause.TIME_OUT,
            )
        return verdict if is_new and verdict.outcome == "failed" else Verdict("passed")

    def _run(self, when: str, request: Message, timeout: float) -> tuple[Phase, Verdict]:
        pool = self.session.pool
        patience = PATIENCE if self.session.adopts in ("plain", "torchrun") else math.inf
        if watch := pool.watch:
            watch.listen = self._listen
        phase = pool.run(request, timeout, patience, self._listen)
        phase.timeout, self._spent = self._timeout, self._spent + phase.seconds
        if self._evidence is None:
            forward(self.item, when, phase, self._logs)
        elif when != "teardown":
            self._evidence.note_the_end(phase)
        verdict = judge(phase)
        if verdict.outcome != "passed":
            self._is_own_error = verdict.kind == Cause.EXCEPTION
        if watch:
            verdict = self._with_children(when, verdict, watch)
        for report in phase.reports().values():
            self._note(report, keeps_snapshots=verdict.outcome != "failed")
        return phase, verdict

    def _with_children(self, when: str, own: Verdict, watch: ChildWatch) -> Verdict:
        verdict, let_pass = watch.children.judge(own, watch.is_stuck)
        self._is_own_error &= not watch.children.has_ranks_left()
        if verdict.outcome == "passed" and let_pass:
            self.notes["remarks"] = [f"a child failed, which was allowed: {let_pass[0]}"]
        if when != "teardown" and watch.children.touched_device:
            self.notes["touched_device"] = True
        return verdict

    def _listen(self, rank: int, message: Message) -> bool:
        if self._evidence and not self._is_ending:
            self._evidence.take(rank, message)
        return False

    def _note(self, report: Report, keeps_snapshots: bool) -> None:
        notes = self.notes
        notes["leaks"] += [leak for leak in report.leaks if leak not in notes["leaks"]]
        notes["snapshots"] += map(astuple, report.snapshots if keeps_snapshots else ())
        if report.touched_device is not None:
            notes["touched_device"] = report.touched_device or notes.get("touched_device", False)
        if report.remarks:
            notes["remarks"] = list({*notes.get("remarks", []), *report.remarks})
        if report.worst_error is not None:
            notes["worst_error"] = max(report.worst_error, notes.get("worst_error", 0.0))
        if report.tolerance_used is not None:
            notes["tolerance_used"] = max(report.tolerance_used, notes.get("tolerance_used", 0.0))


def _left_some_ranks_behind(phase: Phase, verdict: Verdict) -> bool:
    """Whether the test was skipped for something that only some of its ranks needed."""
    skipped = [report for report in phase.reports().values() if report.skips_all or report.idle]
    return verdict.kind == Cause.UNSUPPORTED and (
        len(skipped) < len(phase.ranks) or bool(phase.matcher.pending())
    )


ATTEMPT = pytest.StashKey[Attempt]()
