"""One try at one test on one pool: its three phases, and what the ranks hand back from each."""

import builtins
import warnings
from pathlib import Path
from typing import Any

import pytest

from shardcheck.launch.pool import Pool
from shardcheck.plugin.items import PLAN
from shardcheck.protocol import Message
from shardcheck.verdict.judge import Verdict, judge
from shardcheck.verdict.ledger import Ledger
from shardcheck.verdict.step import Step
from shardcheck.wording import name_ranks

_LAST_RITES = 0.7
"""Seconds for the surviving ranks of a broken pool to run their finalizers."""


class Attempt:
    def __init__(self, item: pytest.Item, pool: Pool, timeout: float, logs: list[Path]) -> None:
        self.item, self.pool = item, pool
        self.failed = False
        """Whether the pool has seen a failure, expected or not."""
        self.notes: dict[str, Any] = {"leaks": [], "snapshots": []}
        self._timeout, self._spent = timeout, 0.0
        self._logs = logs
        self._in_order = True
        pool.ledger = Ledger()

    def run(self, when: str, command: str | None = None, **fields: Any) -> Verdict:
        self.failed, had_failed = True, self.failed  # Stays so if we are interrupted.
        self._in_order, was_in_order = False, self._in_order
        if had_failed:
            self.pool.ledger = Ledger()
        timeout = self._timeout if had_failed else self._timeout - self._spent
        step = self.pool.step(command or when, timeout if was_in_order else _LAST_RITES, **fields)
        step.timeout, self._spent = self._timeout, self._spent + step.seconds
        self._keep(when, step)
        if not was_in_order:
            return Verdict("passed")  # Whatever happened follows from the failure.
        verdict = self._check_snapshots(step) or judge(step)
        self.failed = had_failed or verdict.outcome in ("failed", "xfailed", "uncollected")
        self._in_order = len(step.reports()) == self.pool.size and not (
            self.failed and (step.ledger.pending() or step.ledger.mismatch())
        )
        return Verdict("passed") if had_failed and verdict.culprit is None else verdict

    def _check_snapshots(self, step: Step) -> Verdict | None:
        seen = {rank: report.snapshots for rank, report in step.reports().items()}
        if step.troubled or len(seen) < self.pool.size:
            return None
        values: dict[tuple[str, int], dict[str, list[int]]] = {}
        for rank, snapshots in seen.items():
            for path, line, actual, _ in snapshots:
                values.setdefault((path, line), {}).setdefault(actual, []).append(rank)
        for (path, line), ranks_by_value in values.items():
            if len(ranks_by_value) > 1:
                message = f"the snapshot at {path}:{line} was not rewritten, because ranks disagree"
                evidence = [
                    f"{name_ranks({*r})} saw:\n{text}" for text, r in ranks_by_value.items()
                ]
                return Verdict("failed", message, f"{path}:{line}", evidence)
        self.notes["snapshots"] += [snapshot for each in seen.values() for snapshot in each]
        return None

    def _keep(self, when: str, step: Step) -> None:
        item, raised = self.item, []
        for rank, state in enumerate(step.ranks):
            for stream, text in state.output.items():
                item.add_report_section(when, f"{stream} [rank {rank}]", text)
                self._log(rank, when, text)
        for rank, report in step.reports().items():
            for title, text in report.sections:
                kind = title.removeprefix("Captured ").removesuffix(f" {when}")
                item.add_report_section(when, f"{kind} [rank {rank}]", text)
                self._log(rank, when, text and f"{text}\n")
            self._log(rank, when, report.traceback and f"{report.traceback}\n")
            item.user_properties += [
                pair for pair in map(tuple, report.properties) if pair not in item.user_properties
            ]
            raised += [warning for warning in report.warnings if warning not in raised]
            self.notes["leaks"] += [
                leak for leak in report.leaks if leak not in self.notes["leaks"]
            ]
            for name in ("worst_error", "tolerance_used"):
                if (value := getattr(report, name)) is not None:
                    self.notes[name] = max(value, self.notes.get(name, 0.0))
            if report.stops_session:
                item.session.shouldstop = f"rank {rank} called pytest.exit: {report.message}"
        for warning in raised:
            self._warn(warning)

    def _warn(self, warning: Message) -> None:
        name, text = warning["category"], warning["message"]
        category = getattr(builtins, name, None) or getattr(pytest, name, None)
        if not isinstance(category, type) or name.startswith("Pytest"):
            category, text = Warning, f"{name}: {text}"
        message = warnings.WarningMessage(
            category(text), category, warning["filename"], warning["lineno"]
        )
        self.item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": self.item.nodeid,
                "location": None,
            }
        )

    def _log(self, rank: int, when: str, text: str) -> None:
        for folder in self._logs if text else ():
            folder.mkdir(parents=True, exist_ok=True)
            name = f"{self.item.stash[PLAN].world}-rank{rank}.log".replace(":", "-")
            with (folder / name).open("a", encoding="utf-8", errors="replace") as log:
                log.write(f"==== {self.item.nodeid} ({when})\n{text}")
