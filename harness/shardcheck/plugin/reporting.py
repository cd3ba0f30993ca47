"""From a verdict to the report that pytest's own protocol makes of the phase."""

from collections.abc import Generator
from dataclasses import asdict

import pytest

from shardcheck.compat.pytest import expected_failure
from shardcheck.plugin.attempt import ATTEMPT
from shardcheck.plugin.failure import Failure
from shardcheck.plugin.items import DIAGNOSIS, PLAN, Notes
from shardcheck.plugin.options import Options
from shardcheck.verdict.judge import Verdict

_VERDICT = pytest.StashKey[Verdict | None]()


def raise_as_outcome(item: pytest.Item, verdict: Verdict) -> None:
    """End the phase here as it ended on the ranks."""
    match verdict.outcome:
        case "failed" | "unstarted":
            item.stash[_VERDICT] = verdict
            raise pytest.fail.Exception(verdict.text, pytrace=False) from None
        case "skipped":
            item.stash[_VERDICT] = verdict
            pytest.skip(verdict.message)
        case "xfailed":
            pytest.xfail(verdict.message)
        case "xpassed" | "xpassed_strict":  # The marker may have been added on the ranks.
            strict = verdict.outcome == "xpassed_strict"
            item.add_marker(pytest.mark.xfail(reason=verdict.message, strict=strict))


class Reporting:
    """Puts the ranks' evidence into the report, in place of a traceback through this plugin."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if PLAN not in item.stash:
            return report
        plan, attempt = item.stash[PLAN], item.stash.get(ATTEMPT, None)
        verdict, item.stash[_VERDICT] = item.stash.get(_VERDICT, None), None
        if verdict is None and report.failed and call.excinfo:  # pytest-timeout, for one.
            stacks = attempt.session.pool.last_stacks if attempt else []
            verdict = Verdict(
                "failed", call.excinfo.exconly(), evidence=stacks or [report.longreprtext]
            )
        elif verdict is None and report.failed:  # A strict xfail that passed.
            verdict = Verdict("failed", report.longreprtext)
        if verdict and _is_beyond_any_xfail(item, verdict):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if verdict and report.failed:
            report.longrepr = Failure(item, verdict, self._options)  # type: ignore[assignment]
        elif verdict and verdict.outcome == "skipped" and verdict.where:
            path, _, line = verdict.where.rpartition(":")
            report.longrepr = (path, int(line), f"Skipped: {verdict.message}")
        notes = Notes(
            test=(plan.id, plan.world.backend, plan.world.size),
            reason=verdict.message if verdict else "",
            raising_rank=verdict.raising_rank if verdict else None,
            expectations=plan.expectations,
        )
        if attempt and call.when == "teardown":
            notes |= attempt.notes
        if diagnosis := item.stash.get(DIAGNOSIS, None):
            notes["diagnosis"] = asdict(diagnosis)
            del item.stash[DIAGNOSIS]
        report.world = notes  # type: ignore[attr-defined]
        return report


def will_be_xfailed(item: pytest.Item, failure: Verdict) -> bool:
    is_marked = not item.config.getoption("runxfail", False) and expected_failure(item)
    return bool(is_marked) and not _is_beyond_any_xfail(item, failure)


def _is_beyond_any_xfail(item: pytest.Item, verdict: Verdict) -> bool:
    """Whether no xfail can cover this verdict, as none expects a test that never ran.

    A rank judges `raises` by itself, since it has the error.
    """
    markers = item.iter_markers("xfail")
    return verdict.outcome == "unstarted" or (
        verdict.raising_rank is not None and all(m.kwargs.get("raises") for m in markers)
    )
