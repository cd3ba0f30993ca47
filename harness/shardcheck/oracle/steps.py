"""From all ranks' findings of several steps to the first difference. It starts no process."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardcheck.oracle import differences, tolerance
from shardcheck.oracle.findings import Difference, Evidence, Findings
from shardcheck.oracle.kinds import MEASURED, Fact, Kind
from shardcheck.oracle.outcome import Outcome, Row, Status, cannot_tell
from shardcheck.protocol.scripts import Heading
from shardcheck.protocol.wording import count, some

_EXPLANATORY = (Kind.INPUT, Kind.ACTIVATION)
"""The kinds that only explain a failure, since they may differ with no fault."""


@dataclass
class Steps:
    """The findings of all steps of a run.

    `difference` is the first that any step shows, at the step `failed_at`.
    """

    run: list[Findings]
    trained: Mapping[int, set[str]] = field(default_factory=dict)
    """The parameters that the reference trains in each step. The ranks must train them too."""
    reruns: tuple[list[Findings], ...] = ()
    """How far each rerun with a jitter is from the run that it repeats."""
    unrepeatable: Difference | None = None
    """Why a rerun was no measure of rounding."""

    def __post_init__(self) -> None:
        self.dtype = tolerance.coarsest("float32", *(found.dtype for found in self.run))
        own = (replace(found, measures=[*map(copy.copy, found.measures)]) for found in self.run)
        self._steps = _by_step(list(own) if self.reruns else self.run)
        noise = [m for rerun in self.reruns for found in rerun for m in found.measures]
        tolerance.allow_for_noise((measure for _, measure in self._measures()), noise)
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
        stepped = {measure.name for measure in self._steps[step].measures(Kind.UPDATE)}
        if names := sorted(self.trained.get(step, set()) - stepped):
            text = f"the reference trains {some(names)}, and no rank does"
            return Difference(Kind.NO_OPTIMIZER, text)
        return None

    @property
    def kind(self) -> Kind | None:
        return self.difference.kind if self.difference else None

    @property
    def evidence(self) -> Evidence:
        """The findings of the step that failed."""
        return self._steps[self.failed_at]

    @property
    def is_gross(self) -> bool:
        """Whether no other measure of the noise could explain it."""
        found = self.difference and self.difference.measure
        return not found or found.kind not in differences.NOISY or found.is_gross

    def next_jitter(self) -> float:
        """Returns how much to disturb the next rerun, or 0 if none could change the verdict."""
        is_settled = self.kind in (None, *differences.CERTAIN) or self.unrepeatable
        if is_settled or len(self.reruns) >= (1 if self.is_gross else 2):
            return 0.0
        return tolerance.jitter_for(self.dtype) * (-1 if self.reruns else 1)

    def with_rerun(self, rerun: list[Findings], ending: str) -> "Steps":
        """Widens the tolerance by a rerun's noise, unless that is more than its jitter explains."""
        steps = _by_step(rerun)
        moved = ((step, _unrepeatable(each, self.dtype)) for step, each in steps.items())
        reasons = [f"step {step}: {how}" for step, how in moved if how]
        if len(steps) < len(self._steps):
            reasons.append(f"its second run ended early. {ending}".strip())
        if not reasons:
            return replace(self, reruns=(*self.reruns, rerun))
        text = f"the script differs from itself between two runs: {reasons[0]}"
        return replace(self, unrepeatable=Difference(Kind.UNREPEATABLE, text, is_fault=False))

    def wrong_module(self, must_hold_samples: bool = False) -> str:
        """The module in which the first difference arises, if it is one of forward."""
        found = self.difference and self.difference.measure
        if not found or found.kind != Kind.ACTIVATION:
            return ""
        if must_hold_samples and found.is_scalar:
            return ""
        kind = (self.evidence.fact(Fact.TYPES) or {}).get(found.module)
        return f"{found.module or 'the model'}{f' ({kind})' if kind else ''}"

    def rows(self) -> list[Row]:
        """Returns the measures to show.

        What differs with no fault is left out, such as a loss's term or a right step's activations.
        """
        worst: dict[tuple[int, int, int, str], Row] = {}
        for row in self._measures():
            step, measure = row
            is_exempt = measure.kind == Kind.LOSS or (
                measure.kind in _EXPLANATORY and step != self.failed_at
            )
            if not (measure.is_wrong and is_exempt):
                name = measure.title or measure.name
                key = step, MEASURED.index(measure.kind), measure.order, name
                worst[key] = max(worst.get(key, row), row, key=lambda each: each.measure.error)
        return [worst[key] for key in sorted(worst)]

    def conclusion(self, most_steps: int) -> Outcome:
        """Returns the outcome of a run in which no step shows a difference."""
        flags = any(r.has_gradients for r in self.run), any(r.has_trained for r in self.run)
        if found := differences.could_not_fail(*flags):
            return cannot_tell(found.kind, found.text)
        rows, every = self.rows(), [measure for _, measure in self._measures()]
        if (share := tolerance.too_wide(measure for _, measure in rows)) >= 1:
            text = f"rounding in {self.dtype} may move a typical gradient by {share:.0%}"
            return cannot_tell(Kind.TOO_NOISY, f"{text}, so a missing one would have passed")
        kinds = {m.kind for m in every if m.kind == Kind.LOSS or not m.is_wrong}
        decisive = (m for _, m in rows if m.kind not in (*_EXPLANATORY, Kind.LOSS))
        used = max(abs(m.error) / m.allowed for m in decisive if 0 < m.allowed < math.inf)
        noise = " and the reference's own noise allow" if self.reruns else " allows"
        text = (
            f"{count(len(rows), 'value')} in {count(len(self._steps), 'step')} agree with the "
            f"reference; the worst is at {used:.0%} of what {self.dtype}{noise}"
        )
        unseen = (kind for kind in (*_EXPLANATORY, Kind.LOSS) if kind not in kinds)
        gaps = [f"any {kind}, as none was seen like the reference's" for kind in unseen]
        if any(m.is_wrong and m.kind in kinds and m.kind in _EXPLANATORY for m in every):
            gaps.append(
                "inputs and activations that are no part of the reference's, such as partial sums"
            )
        if share:
            gaps.append(f"errors under {share:.0%} of a gradient's size, which rounding could make")
        if len(self._steps) == most_steps:
            gaps.append(f"any steps after step {most_steps}; see --steps")
        outcome = Outcome(Status.PASSED, text, rows=rows).add(Heading.NOT_COMPARED, *gaps)
        return outcome.add(Heading.COMPARED, f"each {', '.join(k for k in MEASURED if k in kinds)}")


def _by_step(findings: list[Findings]) -> dict[int, Evidence]:
    steps: dict[int, Evidence] = {}
    for found in sorted(findings, key=lambda found: (found.step, found.rank)):
        steps.setdefault(found.step, Evidence()).ranks.append(found)
    return steps


def _unrepeatable(rerun: Evidence, dtype: str) -> str:
    """How it differs by more than its jitter explains."""
    far = [measure for measure in rerun.wrong(Kind.INPUT) if measure.error > measure.scale / 5]
    for measure in (*rerun.wrong(Kind.INITIAL_VALUE), *far, *rerun.wrong(Kind.SETTING)):
        return f"{measure.title or measure.name} is not the same twice"
    moved = tolerance.too_noisy(differences.products(rerun), dtype)
    return f"the gradients move by {moved:.0%} from one run to the next" if moved else ""
