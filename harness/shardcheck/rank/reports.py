"""From pytest's report of a phase on this rank to the message that pytest's own process gets."""

import io
import traceback
import warnings
from pathlib import Path
from typing import Any

import pytest

from shardcheck.protocol import Message, Report
from shardcheck.wording import clip

_LONGEST = 64 * 1024
_STRICT = "[XPASS(strict)] "


def summarise(item: pytest.Item, call: pytest.CallInfo[Any], made: pytest.TestReport) -> Report:
    report = Report(made.outcome)
    if hasattr(made, "wasxfail"):
        report.outcome, report.message = "xpassed" if made.passed else "xfailed", made.wasxfail
    elif made.skipped and isinstance(made.longrepr, tuple):
        path, line, reason = made.longrepr
        report.where, report.message = f"{path}:{line}", reason.removeprefix("Skipped: ")
    elif isinstance(made.longrepr, str) and made.longrepr.startswith(_STRICT):
        report.outcome, report.message = "xpassed_strict", made.longrepr.removeprefix(_STRICT)
    elif made.failed:
        report = failure(made, call.excinfo, item.path)
    report.sections = [
        [title, clip(text, _LONGEST)]
        for title, text in made.sections
        if title.endswith(call.when) or not title.startswith("Captured")
    ]
    report.properties = [list(pair) for pair in item.user_properties]
    return report


def failure(
    made: pytest.TestReport, raised: pytest.ExceptionInfo[Any] | None, path: Path
) -> Report:
    crash = getattr(made.longrepr, "reprcrash", None)
    message = crash.message if crash else str(made.longrepr)
    where = f"{crash.path}:{crash.lineno}" if crash else ""
    if where.startswith(str(Path(__file__).parent)):
        where, message = "", message.removeprefix("Failed: ")
    if raised:
        frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(raised.tb)]
        if own := [frame for frame in frames if frame[0] == str(path)]:
            where = "{}:{}".format(*own[-1])
        if isinstance(raised.value, SystemExit):
            message = f"SystemExit: it called sys.exit({raised.value.code!r})"
        elif isinstance(raised.value, pytest.FixtureLookupError):
            message = f"fixture {raised.value.argname!r} not found"
    stops = raised is not None and isinstance(raised.value, pytest.exit.Exception)
    text = clip(_render(made), _LONGEST)
    return Report("failed", clip(message, 4096), where, text, stops_session=stops)


def _render(made: pytest.TestReport) -> str:
    from _pytest._io import TerminalWriter

    writer = TerminalWriter(text := io.StringIO())
    writer.hasmarkup = False
    made.toterminal(writer)
    return text.getvalue().strip("\n")


def describe_warning(warning: warnings.WarningMessage) -> Message:
    return {
        "message": clip(str(warning.message), 4096),
        "category": warning.category.__name__,
        "filename": warning.filename,
        "lineno": warning.lineno,
    }
