"""The runs of `shardcheck compare`, and which of them are needed."""

import math
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.scripts import ScriptRun, run_script
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import RunScript
from shardcheck.protocol.wording import count
from shardcheck.verdict.comparison import Comparison, Point, Ranks

_LEAST_JITTER = 1e-5
"""Far above float32's rounding, so that it flips the ReLUs and routers that rounding might."""


@dataclass
class Side:
    """One way to run the script."""

    backend: BackendInfo
    size: int
    arguments: list[str]

    def __str__(self) -> str:
        return f"{count(self.size, 'rank')} of {self.backend.name}"


@dataclass
class Outcome:
    """That of a whole comparison. It is `skipped` if nothing could be compared."""

    outcome: str
    text: str
    points: list[Point] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubted: str = ""
    """What it may be due to, and could be switched off."""


def compare(
    server: ForkServer,
    request: RunScript,
    judged: Side,
    reference: Side,
    timeout: float = math.inf,
) -> Outcome:
    request = replace(request, switched_off=[])
    while True:
        with tempfile.TemporaryDirectory(prefix="shardcheck-") as request.folder:
            outcome = _Attempt(server, request, judged, reference, timeout).outcome()
        if outcome.doubted in ("", *request.switched_off):
            outcome.notes += [f"{what}, which was switched off" for what in request.switched_off]
            return outcome
        request.switched_off.append(outcome.doubted)


@dataclass
class _Attempt:
    """All runs of one attempt have the same things switched off."""

    server: ForkServer
    request: RunScript
    judged: Side
    reference: Side
    timeout: float

    def _run(self, side: Side, **changes: Any) -> ScriptRun:
        request = replace(self.request, arguments=side.arguments, **changes)
        return run_script(self.server, side.backend, side.size, request, self.timeout)

    def outcome(self) -> Outcome:
        recorded = self._run(self.reference, role="record")
        if not recorded.compared and self.judged.size > self.reference.size:
            self.request.devices = self.judged.size  # Some scripts insist on several.
            again = self._run(self.reference, role="record")
            recorded = again if again.compared else recorded
        steps = max((compared.step for _, compared in recorded.compared), default=0)
        if recorded.verdict.outcome != "passed" or not steps:
            return self._without_reference(recorded)
        if _dropout(recorded) == "lost":
            return Outcome("skipped", "", doubted="dropout")
        run = self._run(self.judged, role="follow", steps=steps)
        outcome = self._judge(run, steps)
        outcome.notes = [*run.notes, *outcome.notes]
        if _dropout(run) == "lost" and outcome.outcome == "passed":
            outcome.doubted = "dropout"
        return outcome

    def _without_reference(self, recorded: ScriptRun) -> Outcome:
        """The script may still have a fault of its own."""
        run = self._run(self.judged, role="watch")
        if run.fault:
            return Outcome("failed", run.fault)
        if run.verdict.outcome != "passed":
            return _refusal(run)
        if recorded.verdict.outcome == "passed":
            where = " in the reference" * bool(run.invariants.steps)
            why = f"no torch.optim optimizer steps{where}. `shardcheck watch` checks the rest."
            return Outcome("skipped", f"the script never steps: {why}{_last_output(recorded)}")
        return Outcome(
            "skipped",
            f"the script runs on {self.judged}, but not as the reference, on {self.reference}: "
            f"{recorded.verdict.text}{_last_output(recorded)}\n"
            "Hint: change the reference with --reference-args or --reference-size.",
        )

    def _judge(self, run: ScriptRun, steps: int) -> Outcome:
        has_own_arguments = self.reference.arguments != self.judged.arguments
        comparison = Comparison(run.compared, [], has_own_arguments)
        difference = comparison.first_difference()
        jitter = max(comparison.epsilon, _LEAST_JITTER)
        noise: Ranks = []
        for sign in (1, -1):
            if (
                not difference
                or difference.kind in ("batch size", "shuffling")
                or (noise and difference.is_gross)
            ):
                break
            again = self._run(self.reference, role="follow", steps=steps, jitter=sign * jitter)
            if how := _unrepeatable(again, comparison.epsilon):
                if run.fault:
                    return Outcome("failed", run.fault)
                return Outcome("skipped", how, doubted=_doubted(again))
            noise += again.compared
            comparison = Comparison(run.compared, noise, has_own_arguments)
            difference = comparison.first_difference()
        points, fault = comparison.judged_points(), run.invariants.fault
        doubted = _doubted(run, difference.kind) if difference else ""
        if (
            difference
            and difference.is_fault
            and not 0 < run.invariants.fault_step < difference.step
        ):
            # It takes two small batches to be sure that ranks read the same.
            is_related = run.invariants.fault_step == difference.step or difference.kind == "input"
            also = [fault] if fault and is_related else []
            return Outcome("failed", "\n\n".join([difference.text, *also]), points, [], doubted)
        if run.fault:
            return Outcome("failed", run.fault, doubted=_doubted(run))
        if run.verdict.outcome != "passed":
            return _refusal(run)
        if difference:
            return Outcome("skipped", difference.text, doubted=doubted)
        return self._agreement(comparison, points, steps)

    def _agreement(self, comparison: Comparison, points: list[Point], steps: int) -> Outcome:
        kinds = {point.measure.kind for point in points}
        if "gradient" not in kinds:
            why = f"on {self.judged}, the script never steps on a gradient that the reference has"
            return Outcome("skipped", why)
        notes = ["buffers, and the loss"]
        notes += [
            f"{kind}s, as none were seen with the reference's shape"
            for kind in _SEEN
            if kind not in kinds
        ]
        if len(points) < len(comparison.points):
            notes.append("inputs and activations that differ by right, such as partial sums")
        if (taken := len(comparison.steps)) < (self.request.steps or 0):
            first = "reference" if taken == steps else "script"
            notes.append(f"steps after step {taken}, where the {first} ended")
        used = max(point.measure.error / point.allowed for point in points if point.allowed)
        agree = f"{count(len(points), 'value')} in {count(taken, 'step')} agree with the reference"
        return Outcome(
            "passed", f"{agree}; the worst is at {used:.0%} of what is allowed", points, notes
        )


_SEEN = ("input", "activation")
_AFTER_DROPOUT = ("activation", "gradient", "clipping norm")


def _dropout(run: ScriptRun) -> str:
    return min(filter(None, (compared.dropout for _, compared in run.compared)), default="")


def _doubted(run: ScriptRun, kind: str = "gradient") -> str:
    """A mask is found by its input, and equal samples may be given each other's."""
    return (
        kind if kind == "shuffling" else "dropout" * bool(_dropout(run) and kind in _AFTER_DROPOUT)
    )


def _unrepeatable(again: ScriptRun, epsilon: float) -> str:
    how = Comparison(again.compared, [], False).unrepeatable(epsilon)
    if not how and (again.verdict.outcome != "passed" or not again.compared):
        how = f"its second run ended early. {again.verdict.message}".strip()
    return how and (
        f"the script differs from itself between two runs: {how}. Hint: seed it, or pass --seed 0; "
        "and keep it from resuming what an earlier run has saved."
    )


def _refusal(run: ScriptRun) -> Outcome:
    return Outcome("skipped", run.verdict.message + _last_output(run))


def _last_output(run: ScriptRun) -> str:
    lines = run.output.strip().splitlines()[-5:]
    return "".join(["\nits last output:" * bool(lines), *(f"\n  {line[-300:]}" for line in lines)])
