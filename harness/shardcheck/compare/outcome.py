"""From all ranks' findings of all steps to the outcome of a comparison. It starts no process."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardcheck.oracle import differences, tolerance
from shardcheck.oracle.findings import KINDS, Difference, Evidence, Findings, Measure
from shardcheck.oracle.rules import report
from shardcheck.protocol.wording import count, some

_EXPLANATORY = ("input", "activation")
"""These may differ with no fault, as partial sums do."""


class Row(NamedTuple):
    """One tensor in one step, on the rank where it is furthest off."""

    step: int
    measure: Measure


@dataclass
class CompareOutcome:
    """`passed`, `failed`, or `skipped` if the runs could not be compared."""

    outcome: str
    text: str
    rows: list[Row] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cause: str = ""
    """The operator that is wrong on the device, if one is."""
    reproduction: str = ""


def cannot_tell(kind: str, text: str) -> CompareOutcome:
    return CompareOutcome("skipped", report(Difference(kind, text, is_fault=False)))


class Steps:
    """`difference` is the first that any shows, at `failed_at`."""

    def __init__(self, run: list[Findings], trained: list[set[str]], has_grown: bool) -> None:
        """`has_grown` is whether the ranks' batch is larger than the script's in one process."""
        self._found, self._trained = _by_step(run), trained
        self.dtype = tolerance.coarsest("float32", *(found.dtype for found in run))
        self.scaled = _take_out_scaled_settings(run, has_grown)
        self.reruns: list[Measure] = []
        self.unrepeatable: Difference | None = None
        """Why a rerun was no measure of rounding."""
        self._judge()

    def _judge(self) -> None:
        self._steps = copy.deepcopy(self._found) if self.reruns else self._found
        tolerance.allow_for_noise((measure for _, measure in self._measures()), self.reruns)
        self.difference, self.failed_at = None, 0
        for step, evidence in self._steps.items():
            if found := differences.first_difference(evidence) or self._left_out(step):
                self.difference, self.failed_at = found, step
                return

    def _measures(self) -> list[Row]:
        steps = self._steps.items()
        return [
            Row(n, m) for n, evidence in steps for rank in evidence.ranks for m in rank.measures
        ]

    def _left_out(self, step: int) -> Difference | None:
        stepped = {measure.name for measure in self._steps[step].measures("update")}
        if names := sorted(self._trained[step - 1] - stepped):
            return Difference(
                "no optimizer", f"the reference trains {some(names)}, and no rank does"
            )
        return None

    @property
    def is_gross(self) -> bool:
        """Whether no other measure of the noise could explain it."""
        found = self.difference and self.difference.measure
        return (
            not found or found.kind not in differences.NOISY or found.error > 1000 * found.allowed
        )

    def allow_for(self, rerun: list[Findings], ending: str) -> None:
        steps = _by_step(rerun)
        reasons = [
            f"step {n}: {how}"
            for n, each in steps.items()
            if (how := _unrepeatable(each, self.dtype))
        ]
        if len(steps) < len(self._found):
            reasons.append(f"its second run ended early. {ending}".strip())
        if reasons:
            text = f"the script differs from itself between two runs: {reasons[0]}"
            self.unrepeatable = Difference("unrepeatable", text, is_fault=False)
        else:
            self.reruns += [measure for found in rerun for measure in found.measures]
            self._judge()

    def activation(self) -> str:
        """The module in which the first difference arises, if it is one of forward."""
        found = self.difference and self.difference.measure
        if not found or found.kind != "activation":
            return ""
        kind = (self._steps[self.failed_at].fact("types") or {}).get(found.module)
        return f"{found.module or 'the model'}{f' ({kind})' if kind else ''}"

    def report(self, try_microbatches: Callable[[Measure], list[list[float]]]) -> str:
        assert self.difference
        self._steps[self.failed_at].try_microbatches = try_microbatches
        return report(self.difference, self._steps[self.failed_at], f"step {self.failed_at}")

    def rows(self) -> list[Row]:
        """Without what differs with no fault: a loss's term, or a right step's activations."""
        worst: dict[tuple[int, int, int, str], Row] = {}
        for row in self._measures():
            step, measure = row
            is_exempt = measure.kind == "loss" or (
                measure.kind in _EXPLANATORY and step != self.failed_at
            )
            if not (measure.is_wrong and is_exempt):
                key = step, KINDS.index(measure.kind), measure.order, measure.title or measure.name
                worst[key] = max(worst.get(key, row), row, key=lambda each: each.measure.error)
        return [worst[key] for key in sorted(worst)]

    def conclusion(self, most_steps: int) -> CompareOutcome:
        """Where no step shows a difference."""
        ranks = [rank for evidence in self._steps.values() for rank in evidence.ranks]
        flags = any(r.has_gradients for r in ranks), any(r.has_trained for r in ranks)
        if found := differences.could_not_fail(*flags):
            return CompareOutcome("skipped", report(found))
        rows, every = self.rows(), [measure for _, measure in self._measures()]
        kinds = {m.kind for m in every if m.kind == "loss" or not m.is_wrong}
        decisive = (m for _, m in rows if m.kind not in (*_EXPLANATORY, "loss"))
        used = max(abs(m.error) / m.allowed for m in decisive if 0 < m.allowed < math.inf)
        noise = " and the reference's own noise allow" if self.reruns else " allows"
        text = (
            f"{count(len(rows), 'value')} in {count(len(self._steps), 'step')} agree with the "
            f"reference; the worst is at {used:.0%} of what {self.dtype}{noise}"
        )
        outcome = CompareOutcome("passed", text, rows, [kind for kind in KINDS if kind in kinds])
        unseen = (kind for kind in (*_EXPLANATORY, "loss") if kind not in kinds)
        outcome.not_compared = [
            f"any {kind}, as none was seen like the reference's" for kind in unseen
        ]
        if any(m.is_wrong and m.kind in kinds and m.kind in _EXPLANATORY for m in every):
            outcome.not_compared.append(
                "inputs and activations that are no part of the reference's, such as partial sums"
            )
        if len(self._steps) == most_steps:
            outcome.not_compared.append(f"any steps after step {most_steps}; see --steps")
        outcome.notes += self.scaled
        return outcome


def _take_out_scaled_settings(run: list[Findings], has_grown: bool) -> list[str]:
    """A constant factor is the user's choice. With another batch, so is another schedule."""
    settings: dict[str, list[Measure]] = {}
    for measure in (m for found in run for m in found.measures if m.kind == "setting"):
        settings.setdefault(measure.name, []).append(measure)
    notes: dict[str, str] = {}
    for name, own in settings.items():
        ratios = [m.ratio or 1.0 for m in own if m.scale]
        is_constant = all(math.isclose(ratio, ratios[0], rel_tol=1e-4) for ratio in ratios)
        if (wrong := [m for m in own if m.is_wrong]) and (has_grown or is_constant):
            _, ours, theirs = wrong[0].sample[0]
            text = (
                f"is {ours:.6g} on the ranks, and {theirs:.6g} in one process; the ranks' was used"
            )
            notes.setdefault(name.partition(" of ")[0], text)
            for measure in own:
                measure.error = 0.0
    return [f"{what} {text}" for what, text in notes.items()]


def other_length(taken: int, wanted: int, most: int, may_differ: bool) -> CompareOutcome | None:
    ours, theirs = (
        f"{'at least ' if n == most else ''}{count(n, 'step')}" for n in (taken, wanted)
    )
    text = report(Difference("steps", f"the ranks take {ours}, and the reference takes {theirs}"))
    return CompareOutcome("skipped" if may_differ else "failed", text) if taken != wanted else None


def _by_step(findings: list[Findings]) -> dict[int, Evidence]:
    steps: dict[int, Evidence] = {}
    for found in sorted(findings, key=lambda found: (found.step, found.rank)):
        steps.setdefault(found.step, Evidence()).ranks.append(found)
    return steps


def _unrepeatable(rerun: Evidence, dtype: str) -> str:
    """How it differs by more than its jitter explains."""
    far = [measure for measure in rerun.wrong("input") if measure.error > measure.scale / 5]
    for measure in (*rerun.wrong("initial value"), *far, *rerun.wrong("setting")):
        return f"{measure.title or measure.name} is not the same twice"
    moved = tolerance.too_noisy(differences.products(rerun), dtype)
    return f"the gradients move by {moved:.0%} from one run to the next" if moved else ""
