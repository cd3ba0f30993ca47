"""Explains a failure by running its test again: with each operator checked, and as it was."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest

from shardcheck.plugin.items import PLAN, Diagnosis, Plan
from shardcheck.plugin.reporting import will_be_xfailed
from shardcheck.plugin.runtime import Runtime
from shardcheck.protocol.triage import Finding, Triage
from shardcheck.results.causes import error_of, without_numbers
from shardcheck.triage import report
from shardcheck.triage.report import TriageEvidence
from shardcheck.triage.reproduction_file import save_and_try
from shardcheck.verdict.judge import Cause, Verdict

Rerun = Callable[[pytest.Item, Triage | None, TriageEvidence], Verdict]
_RERUNS, _MOST_IN_VAIN = 2, 10
_ENOUGH_ALIKE, _ENOUGH_WITH_ONE_ERROR = 3, 30
_SILENT = (Cause.CRASH, Cause.TIME_OUT)


@dataclass
class _KnownFaults:
    """What this run has learned of one backend."""

    operators: dict[str, None] = field(default_factory=dict)
    reproductions: dict[str, list[str]] = field(default_factory=dict)
    """For each cause, the lines that say where its reproduction is."""
    is_intermittent: bool = False
    diagnoses: dict[object, list[Diagnosis]] = field(default_factory=lambda: defaultdict(list))
    """The diagnoses of each group of failures that look alike."""
    in_vain: int = 0


class Triager:
    """The first failure of a kind is checked in full. Later ones cost less, and then nothing."""

    def __init__(self, runtime: Runtime, rerun: Rerun) -> None:
        self._runtime, self._rerun = runtime, rerun
        self._known: dict[str, _KnownFaults] = defaultdict(_KnownFaults)

    def wants(self, item: pytest.Item, failure: Verdict) -> bool:
        plan, config = item.stash[PLAN], item.config
        if will_be_xfailed(item, failure) or config.getoption("usepdb", False):
            return False
        return bool(self._is_asked(failure) or plan.allowances) and not _will_be_rerun(item)

    def _is_asked(self, failure: Verdict) -> bool:
        """Nothing else can give the line of a device-side assert."""
        return self._runtime.options.triage or failure.kind == Cause.DEVICE_ASSERT

    def diagnose(self, item: pytest.Item, failure: Verdict) -> Diagnosis:
        plan = item.stash[PLAN]
        known, error = self._known[plan.world.backend], without_numbers(error_of(failure.message))
        alike = known.diagnoses[without_numbers(plan.id), error]
        same_error = known.diagnoses[error]
        presumed = _presumed(alike, _ENOUGH_ALIKE) or _presumed(same_error, _ENOUGH_WITH_ONE_ERROR)
        if presumed and not plan.allowances:  # Only what was seen may make a test green.
            lines = [f"triage: not run again, as it fails like {presumed.test}"]
            if presumed.cause:
                lines += [f"  there, {presumed.cause}", *known.reproductions[presumed.cause]]
            diagnosis = replace(presumed, lines=lines)
        else:
            diagnosis = self._diagnose(item, failure, known)
        alike.append(diagnosis)
        same_error.append(diagnosis)
        return diagnosis

    def _diagnose(self, item: pytest.Item, failure: Verdict, known: _KnownFaults) -> Diagnosis:
        plan, diagnosis = item.stash[PLAN], Diagnosis(item.nodeid)
        request = Triage(known=list(known.reproductions), announces=failure.kind in _SILENT)
        expected = [entry.operator for entry in plan.allowances if entry.cause]
        checks = self._is_on_a_device(plan) and bool(self._is_asked(failure) or expected)
        found, evidence, ending = None, TriageEvidence(), failure

        def check(request: Triage) -> tuple[int, Finding] | None:
            nonlocal evidence, ending
            ending = self._rerun(item, request, evidence := TriageEvidence())
            return evidence.first(ending.text if ending.outcome == "failed" else "")

        if checks and (suspects := [*known.operators, *expected]):
            found = check(replace(request, only=suspects, repeats=known.is_intermittent))
        if checks and not found and known.in_vain >= _MOST_IN_VAIN:
            checks = False
            diagnosis.lines = [
                f"triage: not done, as it found nothing in the last {_MOST_IN_VAIN} failures. "
                "Run this test by itself."
            ]
        if checks and not found:
            found = check(request)
        may_be_flaky = found[1].is_intermittent if found else failure.kind != Cause.TIME_OUT
        if may_be_flaky or any(entry.kind == "flaky" for entry in plan.allowances):
            reruns = Counter(
                self._rerun(item, None, TriageEvidence()).outcome for _ in range(_RERUNS)
            )
            if reruns["passed"]:
                diagnosis.flaky = 1 + reruns["failed"], 1 + _RERUNS
        if checks and not found and (diagnosis.flaky or ending.outcome == "passed"):
            found = check(replace(request, repeats=True))
        if found:
            diagnosis.cause, known.in_vain = found[1].cause, 0
            saved = self._learn(found[1], plan, known)
            diagnosis.lines, diagnosis.reproduction = (
                report.found(*found) + saved,
                "".join(saved[:1]),
            )
        elif checks:
            known.in_vain += 1
            diagnosis.lines = _nothing_found(evidence, failure, ending)
        if diagnosis.flaky:
            diagnosis.lines.insert(0, "flaky: it failed {} of {} runs".format(*diagnosis.flaky))
        return diagnosis

    def _is_on_a_device(self, plan: Plan) -> bool:
        """The host would only be compared with itself."""
        assert self._runtime.collected
        return self._runtime.collected.found[plan.world.backend].device_type != "cpu"

    def _learn(self, finding: Finding, plan: Plan, known: _KnownFaults) -> list[str]:
        known.operators[finding.operator] = None
        known.is_intermittent |= finding.is_intermittent
        if finding.cause not in known.reproductions:
            results, config = self._runtime.options.results, self._runtime.config
            beside = results[0].parent if results else config.invocation_params.dir
            lines = save_and_try(finding, plan.world.backend, beside / "shardcheck-triage")
            known.reproductions[finding.cause] = lines
        return known.reproductions[finding.cause]


def _presumed(earlier: list[Diagnosis], enough: int) -> Diagnosis | None:
    """Returns the cause of the earlier failures like this one, if all of them had the same.

    The 4th, 8th, 16th and so on get none, so that they are still checked.
    """
    is_settled = len(earlier) >= enough and len(earlier).bit_count() > 1
    agree = is_settled and all(d.cause == earlier[0].cause and not d.flaky for d in earlier)
    return earlier[0] if agree else None


def _nothing_found(evidence: TriageEvidence, failure: Verdict, checked: Verdict) -> list[str]:
    if checked.outcome == "passed":
        meaning = (
            "It passes while each waits for the host, which points to ordering or compiled code."
        )
        return evidence.nothing_found(meaning)
    is_alike = (checked.where, checked.kind) == (failure.where, failure.kind)
    meaning = "It fails all the same, which points to ordering, memory or the test."
    return evidence.nothing_found(meaning, "" if is_alike else checked.message)


def _will_be_rerun(item: pytest.Item) -> bool:
    """Whether pytest-rerunfailures will run this test again.

    Our own runs in between might change how that one ends.
    """
    if not hasattr(item, "execution_count"):
        return False
    from pytest_rerunfailures import get_reruns_count

    return bool(item.execution_count <= (get_reruns_count(item) or 0))
