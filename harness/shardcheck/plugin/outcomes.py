"""In the process that reports: the header, the results file, the summary and the exit status."""

import os
import platform
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import version
from typing import Any

import pytest

from shardcheck.plugin import summary
from shardcheck.plugin.items import Diagnosis, Notes, notes_of
from shardcheck.plugin.runtime import Collected, Runtime
from shardcheck.protocol.wording import clip, first_line
from shardcheck.results import gate
from shardcheck.results.causes import flakiness
from shardcheck.results.files import BAD, TIMINGS, Result, Run, Timing, Writer
from shardcheck.results.output import ResultsError

_THE_RUN = "shardcheck::run"
_UNMET = "{}: no test of this run failed for that cause"


class Outcomes:
    """Gathers the reports of distributed tests into results."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._config = runtime, runtime.config
        self._run = Run(datetime.now(timezone.utc).isoformat(timespec="seconds"))
        self._writers: list[Writer] = []
        self._open: dict[str, Result] = {}
        self._leaks: dict[str, list[str]] = {}
        self._remarks: dict[str, list[str]] = {}
        self._still_needed: dict[str, bool] = {}
        self._uncollected: dict[str, str] = {}
        self._reruns, self._reproductions = Counter[str](), dict[tuple[str, str], str]()
        self._errors: list[Result] = []
        self._not_adopted: list[str] = []
        self._announced = self._has_lost_results = False
        self._write_error = ""

    def pytest_sessionstart(self) -> None:
        torchrun = self._runtime.torchrun
        if not self._config.option.collectonly and not (torchrun and torchrun.rank):
            try:
                self._writers = list(map(Writer, self._runtime.options.results))
            except (OSError, ResultsError) as error:
                raise pytest.UsageError(f"--world-results: {error}") from None

    def pytest_report_collectionfinish(self) -> list[str]:
        return self._announce()

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        for line in self._announce():
            if reporter:
                reporter.write_line(line)

    def _announce(self) -> list[str]:
        collected = self._runtime.collected
        if collected is None or collected.error or self._announced or self._runtime.follows:
            return []
        self._announced = True
        try:
            self._save(is_final=False)
        except ResultsError as error:
            self._writers = []
            pytest.exit(f"--world-results: {error}", pytest.ExitCode.USAGE_ERROR)
        header = summary.header(collected) if self._config.option.verbose >= 0 else []
        return header + (collected.skipped_files if self._config.option.collectonly else [])

    def _save(self, is_final: bool) -> None:
        run, collected = self._run, self._runtime.collected or Collected()
        if not (self._writers and (collected.planned or run.tests)):  # Earlier results then stay.
            return
        run.versions = {name: version(name) for name in ("shardcheck", "pytest")}
        run.versions["python"] = platform.python_version()
        run.machine = {"platform": platform.platform(), "cores": os.cpu_count()}
        run.backends = [info.stored() for info in collected.backends]
        run.planned, run.adopted = list(collected.planned.values()), collected.adopted
        for writer in self._writers:
            self._has_lost_results |= writer.has_lost_its_file()
            writer.write(run, is_final)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        notes = notes_of(report)
        if notes is None:
            if self._runtime.options.adopt and report.passed and report.when == "call":
                self._not_adopted.append(report.nodeid)
            planned = self._runtime.collected.planned if self._runtime.collected else {}
            if report.nodeid in planned and report.failed:  # Its xdist worker died.
                lost = self._open.setdefault(report.nodeid, Result(*planned[report.nodeid]))
                lost.outcome, lost.reason = "failed", first_line(str(report.longrepr))
                self._close(report.nodeid)
            return
        if report.when == "setup":
            self._open[report.nodeid] = Result(*notes["test"])
        result = self._open.get(report.nodeid)
        if result is None:
            return
        if report.outcome == "rerun":
            self._reruns[report.nodeid] += 1
            del self._open[report.nodeid]
            return
        _update(result, report, notes["reason"])
        if diagnosis := notes.get("diagnosis"):
            self._note_diagnosis(result, Diagnosis(**diagnosis))
        if report.when == "teardown":
            self._note_reruns(result, self._reruns.pop(report.nodeid, 0))
            if timings := dict(report.user_properties).get(TIMINGS):
                self._run.timings += [Timing(**each) for each in timings]  # type: ignore[attr-defined]
            result.worst_error = notes.get("worst_error")
            result.touched_device = notes.get("touched_device")
            if result.passed_on_host:
                result.reason = "it never touched the device"
            if notes.get("leaks"):
                self._leaks[report.nodeid] = notes["leaks"]
            for what in notes.get("remarks", []):
                self._remarks.setdefault(what, []).append(report.nodeid)
            self._note_expectations(result, notes)
            self._close(report.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:  # Each xdist worker reports it.
            self._uncollected[report.nodeid] = str(report.longrepr)

    def _close(self, nodeid: str) -> None:
        self._run.tests.append(self._open.pop(nodeid))
        for writer in self._writers:
            self._has_lost_results |= writer.has_lost_its_file()
            with suppress(ResultsError):  # The tests go on, and their end tries again.
                writer.append(self._run)

    def _note_diagnosis(self, result: Result, diagnosis: Diagnosis) -> None:
        result.cause, result.flaky = diagnosis.cause, diagnosis.flaky and list(diagnosis.flaky)
        self._still_needed[_UNMET.format(diagnosis.allowed_by)] = True
        if diagnosis.reproduction:
            self._reproductions[result.backend, result.cause] = diagnosis.reproduction

    def _note_reruns(self, result: Result, failures: int) -> None:
        """Notes the reruns of pytest-rerunfailures, which would show only the last."""
        if failures and (result.flaky or result.outcome == "passed"):
            result.flaky = [failures + number for number in result.flaky or (0, 1)]
            result.reason = result.reason or flakiness(result)

    def _note_expectations(self, result: Result, notes: Notes) -> None:
        for entry, kind in notes["expectations"].items():
            if kind == "cause":
                self._still_needed.setdefault(_UNMET.format(entry), False)
            elif kind == "xfail" and result.reason.startswith("[XPASS"):
                self._still_needed[f"{entry}: {result.id} now passes"] = False
            elif kind == "tolerance" and result.executed:
                key = f"{entry}: its tests now pass at the usual tolerance"
                needed = result.outcome != "passed" or notes.get("tolerance_used", 0) > 1
                self._still_needed[key] = self._still_needed.get(key, False) or needed

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Ends the results, after the ranks have ended and before JUnit's file is written."""
        collected, option = self._runtime.collected, self._config.option
        ended = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._run.complete = session.exitstatus in ended
        for path, text in self._uncollected.items():
            self._add_error(path, "it could not be collected", text)
        if collected and not collected.error and not self._runtime.follows:
            errors, runs_tests = self._runtime.errors, not (option.collectonly or option.setuponly)
            if runs_tests and session.exitstatus != pytest.ExitCode.INTERRUPTED:
                errors += gate.shortfalls(self._runtime.options.require, self._run.tests)
                errors += self._idle_backends(collected, bool(session.shouldfail))
            if errors:
                self._fail_the_run(session, errors)
        self._run.tests += self._errors
        try:
            self._save(is_final=True)
        except ResultsError as error:
            self._write_error, session.exitstatus = str(error), pytest.ExitCode.USAGE_ERROR

    def _fail_the_run(self, session: pytest.Session, errors: list[str]) -> None:
        """Reports errors as one more failed test, so that every kind of report shows them."""
        text = "\n".join(errors)
        self._add_error(_THE_RUN, first_line(text), text)
        session.testscollected += 1  # Or pytest's progress would pass 100%.
        for when, outcome in (("setup", "failed"), ("teardown", "passed")):
            longrepr = text if outcome == "failed" else None
            report = pytest.TestReport(_THE_RUN, ("", None, _THE_RUN), {}, outcome, longrepr, when)  # type: ignore[arg-type]
            self._config.hook.pytest_runtest_logreport(report=report)
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _add_error(self, what: str, reason: str, text: str) -> None:
        """Adds an error that belongs to no world.

        It has the size 0, and counts on every backend.
        """
        collected, detail = self._runtime.collected or Collected(), clip(text, 16_000)
        for backend in collected.chosen or self._runtime.options.backends:
            self._errors.append(Result(what, backend, 0, "error", reason, detail=detail))

    def _idle_backends(self, collected: Collected, stopped_early: bool) -> list[str]:
        """A run that was asked for a device and executed nothing on it is not green."""
        from shardcheck.backend.registry import base_name

        found = collected.found
        named = self._runtime.options.backends if "backends" in self._runtime.options.typed else []
        asked = [name for name in named if name != "auto"]
        if stopped_early or self._config.getoption("lf", False):
            asked = []
        tried = {t.backend for t in self._run.tests if t.executed or t.outcome in BAD}
        for word in _wanted_words(self._config.option.keyword):
            if word in found and word not in map(base_name, tried):
                asked.append(word)
        errors = []
        for name in dict.fromkeys(asked):
            if name in tried:
                continue
            why = "no test for it was selected"
            if found[name].problem:
                why = f"it is unavailable: {found[name].problem}"
            elif name not in collected.chosen:
                why = f"it runs only when named: add --world-backends {name}"
            elif any(test.backend == name for test in self._run.tests):
                why = "every test for it was skipped"
            errors.append(f"{name} was asked for, but nothing ran on it, because {why}")
        return errors

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        collected = self._runtime.collected
        if collected is None or collected.error or self._config.option.collectonly:
            return
        self._run.planned = list(collected.planned.values())
        stale = collected.stale + [
            entry for entry, needed in self._still_needed.items() if not needed
        ]
        lists_all = self._config.option.verbose > 0
        lines = summary.summary(collected, self._run.results(), self._leaks, stale, lists_all)
        if self._not_adopted:
            lines.append(
                f"passed {len(self._not_adopted)} that were not adopted, and so had no device:"
            )
            lines += summary.named(self._not_adopted, lists_all)
        if (
            lines := lines
            + summary.remarks(self._remarks)
            + summary.causes(self._run.tests, self._reproductions)
        ):
            terminalreporter.write_sep("=", "shardcheck")
            terminalreporter.write_line("\n".join(lines))
        if self._write_error:
            terminalreporter.write_line(f"ERROR: --world-results: {self._write_error}", red=True)
        elif self._has_lost_results:
            terminalreporter.write_line(
                "shardcheck: warning: the results file vanished, and was written again"
            )
        for error in self._runtime.errors:
            terminalreporter.write_line(f"FAILED: {first_line(error)}", red=True, bold=True)


def _update(result: Result, report: pytest.TestReport, cause: str) -> None:
    result.seconds = round(result.seconds + report.duration, 4)
    if report.failed and result.outcome not in BAD:
        result.outcome = "failed" if report.when == "call" else "error"
        result.reason = cause or first_line(report.longreprtext)
        result.detail = clip(report.longreprtext, 16_000)
    elif hasattr(report, "wasxfail") and result.outcome not in BAD:
        result.outcome = "xpassed" if report.passed else "xfailed"
        result.reason = report.wasxfail
        if result.reason.startswith("[NOTRUN]"):
            result.outcome = "skipped"
    elif report.skipped and isinstance(report.longrepr, tuple | list):
        result.outcome, result.reason = "skipped", report.longrepr[2].removeprefix("Skipped: ")
    elif report.passed and report.when == "call":
        result.outcome = "passed"


def _wanted_words(expression: str) -> list[str]:
    """The words of a `-k` expression that are not negated."""
    words, negated, flips = [], [False], False
    for token in re.findall(r"[()]|[^\s()]+", expression):
        if token == "not":
            flips = not flips
            continue
        if token == "(":
            negated.append(negated[-1] != flips)
        elif token == ")":
            negated = negated[:-1] or [False]
        elif token not in ("and", "or") and negated[-1] == flips:
            words.append(token.lower())
        flips = False
    return words
