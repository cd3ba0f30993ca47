"""From all ranks' findings of all steps to the outcome of a comparison. It starts no process."""

import copy
import math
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
class Outcome:
    """It is `skipped` if the runs could not be compared."""

    outcome: str
    text: str
    rows: list[Row] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)


def cannot_tell(kind: str, text: str) -> Outcome:
    return Outcome("skipped", report(Difference(kind, text, is_fault=False)))


class Steps:
    """`difference` is the first that any shows, at `failed_at`."""

    def __init__(
        self,
        run: list[Findings],
        reference: list[Findings],
        has_own_arguments: bool,
        is_cut_short: bool,
    ) -> None:
        """A run that a fault `is_cut_short` by may lack some ranks' findings of its last step."""
        self._reference, self._has_own_arguments = _by_step(reference), has_own_arguments
        self._taken = max((found.step for found in run), default=0)
        ranks = len({found.rank for found in run})
        self._found = {
            step: evidence
            for step, evidence in _by_step(run).items()
            if step in self._reference and not (is_cut_short and len(evidence.ranks) < ranks)
        }
        for reading in filter(None, (found.reading for found in run)):
            reading.has_own_arguments = has_own_arguments
        self.dtype = tolerance.coarsest("float32", *(found.dtype for found in run))
        self._twins: list[Measure] = []
        self._judge()

    def _judge(self) -> None:
        self._steps = copy.deepcopy(self._found) if self._twins else self._found
        tolerance.allow_for_noise((measure for _, measure in self._measures()), self._twins)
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
        trained = (name for rank in self._reference[step].ranks for name in rank.facts["trained"])
        if names := [name for name in dict.fromkeys(trained) if name not in stepped]:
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

    def allow_for(self, twin: list[Findings], ending: str) -> Difference | None:
        """Returns why it is no measure of rounding, if it is none."""
        steps = _by_step(twin)
        reasons = [
            f"step {n}: {how}"
            for n, each in steps.items()
            if (how := _unrepeatable(each, self.dtype))
        ]
        if len(steps) < len(self._reference):
            reasons.append(f"its second run ended early. {ending}".strip())
        if reasons:
            text = f"the script differs from itself between two runs: {reasons[0]}"
            return Difference("unrepeatable", text, is_fault=False)
        self._twins += [measure for found in twin for measure in found.measures]
        self._judge()
        return None

    def report(self) -> str:
        assert self.difference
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

    def conclusion(self, most_steps: int) -> Outcome:
        """Where no step shows a difference."""
        ranks = [rank for evidence in self._steps.values() for rank in evidence.ranks]
        flags = any(r.has_gradients for r in ranks), any(r.has_trained for r in ranks)
        if found := self._other_length(most_steps) or differences.could_not_fail(*flags):
            return Outcome("failed" if found.is_fault else "skipped", report(found))
        rows, every = self.rows(), [measure for _, measure in self._measures()]
        kinds = {m.kind for m in every if m.kind == "loss" or not m.is_wrong}
        used = max(m.error / m.allowed for _, m in rows if 0 < m.allowed < math.inf)
        noise = " and the reference's own noise allow" if self._twins else " allows"
        text = (
            f"{count(len(rows), 'value')} in {count(self._taken, 'step')} agree with the "
            f"reference; the worst is at {used:.0%} of what {self.dtype}{noise}"
        )
        outcome = Outcome("passed", text, rows, [kind for kind in KINDS if kind in kinds])
        unseen = (kind for kind in (*_EXPLANATORY, "loss") if kind not in kinds)
        outcome.not_compared = [
            f"any {kind}, as none was seen like the reference's" for kind in unseen
        ]
        if any(m.is_wrong and m.kind in kinds and m.kind in _EXPLANATORY for m in every):
            outcome.not_compared.append(
                "inputs and activations that are no part of the reference's, such as partial sums"
            )
        if self._taken == most_steps:
            outcome.not_compared.append(f"any steps after step {most_steps}; see --steps")
        return outcome

    def _other_length(self, most_steps: int) -> Difference | None:
        taken, wanted = self._taken, len(self._reference)
        ours, theirs = (
            f"{'at least ' if n == most_steps else ''}{count(n, 'step')}" for n in (taken, wanted)
        )
        text = f"the ranks take {ours}, and the reference takes {theirs}"
        is_fault = taken < wanted or not self._has_own_arguments
        return Difference("steps", text, is_fault=is_fault) if taken != wanted else None


def _by_step(findings: list[Findings]) -> dict[int, Evidence]:
    steps: dict[int, Evidence] = {}
    for found in sorted(findings, key=lambda found: (found.step, found.rank)):
        steps.setdefault(found.step, Evidence()).ranks.append(found)
    return steps


def _unrepeatable(twin: Evidence, dtype: str) -> str:
    """How it differs by more than its jitter explains."""
    far = [measure for measure in twin.wrong("input") if measure.error > measure.scale / 5]
    for measure in (*twin.wrong("initial value"), *far, *twin.wrong("setting")):
        return f"{measure.title or measure.name} is not the same twice"
    moved = tolerance.too_noisy(differences.products(twin), dtype)
    return f"the gradients move by {moved:.0%} from one run to the next" if moved else ""
