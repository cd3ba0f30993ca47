"""From pytest's report of a phase on this rank to the message that the controller gets."""

import os
import traceback
import warnings
from pathlib import Path
from typing import Any

import pytest

from shardcheck.protocol.messages import Poisoned, RecordedWarning, Report
from shardcheck.protocol.wording import clip

_LONGEST = 64 * 1024
_STRICT = "[XPASS(strict)] "
_RUNNERS = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("rank", "adoption"))


def summarise(item: pytest.Item, call: pytest.CallInfo[Any], made: pytest.TestReport) -> Report:
    """What the verdict needs, beside the report itself."""
    report = Report(made.outcome)
    if call.excinfo and isinstance(call.excinfo.value, pytest.FixtureLookupError):
        report = failure(made, call.excinfo, item.path)
        report.outcome = "unstarted" if hasattr(made, "wasxfail") else "failed"  # It never ran.
    elif hasattr(made, "wasxfail"):
        report = Report("xpassed" if made.passed else "xfailed", made.wasxfail)
    elif made.skipped and isinstance(made.longrepr, tuple):
        path, line, reason = made.longrepr
        report = Report("skipped", reason.removeprefix("Skipped: "), f"{path}:{line}")
    elif isinstance(made.longrepr, str) and made.longrepr.startswith(_STRICT):
        report = Report("xpassed_strict", made.longrepr.removeprefix(_STRICT))
    elif made.failed:
        report = failure(made, call.excinfo, item.path)
    made.sections = [
        (title, clip(text, _LONGEST))
        for title, text in made.sections
        if title.endswith(call.when) or not title.startswith("Captured")
    ]
    config = item.config
    report.pytest_report = config.hook.pytest_report_to_serializable(config=config, report=made)
    return report


def failure(
    made: pytest.TestReport, raised: pytest.ExceptionInfo[Any] | None, path: Path
) -> Report:
    crash = getattr(made.longrepr, "reprcrash", None)
    message = crash.message if crash else str(made.longrepr)
    where = f"{crash.path}:{crash.lineno}" if crash else ""
    if where.startswith(_RUNNERS):
        where, message = "", message.removeprefix("Failed: ")
    if raised:
        where = _last_line_in(path, raised.value) or where
        if isinstance(raised.value, SystemExit):
            message = f"SystemExit: it called sys.exit({raised.value.code!r})"
        elif isinstance(raised.value, pytest.FixtureLookupError):
            message = f"fixture {raised.value.argname!r} not found"
    stops = raised is not None and isinstance(raised.value, pytest.exit.Exception)
    text = clip(made.longreprtext, _LONGEST)
    return Report("failed", clip(message, 4096), where, text, stops_session=stops)


def _last_line_in(path: Path, error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
    return f"{path}:{lines[-1]}" if lines else ""


def poisoned(item: pytest.Item, error: Exception) -> Poisoned:
    """One that no line of the test has met gets the test's first."""
    where = _last_line_in(item.path, error) or f"{item.path}:{(item.location[1] or 0) + 1}"
    return Poisoned(f"{type(error).__name__}: {error}", where)


def describe_warning(warning: warnings.WarningMessage) -> RecordedWarning:
    """pytest has no hook that serialises one."""
    classes = [f"{c.__module__}:{c.__name__}" for c in warning.category.__mro__]
    text = clip(str(warning.message), 4096)
    return RecordedWarning(text, classes, warning.filename, warning.lineno)
