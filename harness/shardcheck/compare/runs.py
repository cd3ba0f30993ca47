"""The runs of a comparison, and which of them are needed."""

import math
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

from shardcheck.compare.outcome import Outcome, Steps, cannot_tell
from shardcheck.compare.request import RANK_MODULE, Observe
from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.scripts import ScriptRun, run_script
from shardcheck.oracle.differences import CERTAIN, NOISY
from shardcheck.oracle.rules import report
from shardcheck.oracle.tolerance import jitter_for
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import RunScript
from shardcheck.protocol.wording import count


@dataclass
class Side:
    """One way to run the script."""

    backend: BackendInfo
    size: int
    arguments: list[str]

    def __str__(self) -> str:
        return f"{count(self.size, 'rank')} of {self.backend.name}"


@dataclass
class Runs:
    """None of them has anything switched off."""

    server: ForkServer
    request: RunScript
    judged: Side
    reference: Side
    timeout: float = math.inf
    _changed: list[str] = field(default_factory=list)

    def compare(self) -> Outcome:
        self._ignored = [f"{check}, because of --ignore" for check in self.request.ignored]
        if self.judged == self.reference:
            return self._own_fault() or self._same_run("the reference is this very run")
        if self.request.seed is not None:
            if outcome := self._own_fault():
                return outcome
            # That run has checked them. Ranks that draw their data now draw the same, by our doing.
            self.request = replace(self.request, ignored=[*self.request.ignored, "batches"])
            self._changed.append("every rank was seeded, by --seed")
        with tempfile.TemporaryDirectory(prefix="shardcheck-") as self._folder:
            recorded = self._record()
            if recorded.verdict.outcome == "passed" and recorded.findings:
                return self._judge(recorded, self._observe(self.judged))
        return self._own_fault() or self._without_reference(recorded)

    def _observe(self, side: Side, **changes: Any) -> ScriptRun:
        request = Observe(**vars(self.request) | changes, folder=self._folder)
        request.arguments = side.arguments
        return run_script(self.server, side.backend, side.size, request, self.timeout, RANK_MODULE)

    def _record(self) -> ScriptRun:
        """A reference is never compiled, so that the compiler's faults cannot cancel out."""
        recorded = self._observe(self.reference, is_reference=True, compiles=False)
        if not recorded.findings and self.judged.size > self.reference.size:
            self.request = replace(
                self.request, devices=self.judged.size
            )  # Some insist on several.
            again = self._observe(self.reference, is_reference=True, compiles=False)
            if again.findings:
                self._changed.append(f"the reference was told of {self.judged.size} devices")
                return again
        return recorded

    def _own_fault(self) -> Outcome | None:
        """What needs no reference, of the script just as it is."""
        side, request = self.judged, replace(self.request, seed=None, devices=0)
        return _ending(run_script(self.server, side.backend, side.size, request, self.timeout))

    def _same_run(self, why: str) -> Outcome:
        text = f"{why}, on {self.reference.backend.name}, so the two could not have differed"
        return cannot_tell("same run", text)

    def _without_reference(self, recorded: ScriptRun) -> Outcome:
        if recorded.verdict.outcome == "passed":
            text = "the script never steps: no torch.optim optimizer steps in the reference"
            return cannot_tell("never steps", text + _last_output(recorded))
        text = f"the script runs on {self.judged}, but not as the reference, on {self.reference}"
        return cannot_tell(
            "no reference", f"{text}: {recorded.verdict.text}{_last_output(recorded)}"
        )

    def _judge(self, recorded: ScriptRun, run: ScriptRun) -> Outcome:
        has_own_arguments = self.reference.arguments != self.judged.arguments
        steps = Steps(
            run.findings, recorded.findings, has_own_arguments, is_cut_short=bool(run.fault)
        )
        # The twins' noise is part of the tolerance. It only widens it, so a pass needs none.
        for sign in (1, -1):
            is_open = steps.difference and steps.difference.kind not in CERTAIN
            if is_open and not (sign < 0 and steps.is_gross):
                twin = self._observe(
                    self.reference, jitter=sign * jitter_for(steps.dtype), compiles=False
                )
                if doubt := steps.allow_for(twin.findings, twin.verdict.message):
                    return _ending(run) or Outcome("skipped", report(doubt))
        found, invariants = steps.difference, run.invariants
        # Ranks that disagree show more than a reference does, which may share rank 0's fault.
        is_known = found and (
            0 < invariants.fault_step < steps.failed_at or found.kind == invariants.kind
        )
        if found and found.is_fault and not is_known:
            # It takes two small batches to be sure that ranks read the same.
            texts = [steps.report(), "" if found.kind in NOISY else invariants.fault]
            return Outcome("failed", "\n\n".join(filter(None, texts)), steps.rows())
        if outcome := _ending(run):
            return outcome
        if found:
            return Outcome("skipped", steps.report())
        is_alone = not run.collectives and self.judged.backend == self.reference.backend
        if is_alone and not has_own_arguments:
            return self._same_run("the ranks never communicate, so each is the reference again")
        outcome = steps.conclusion(self.request.steps or 0)
        outcome.not_compared += [*run.notes, *self._ignored]
        outcome.changed += [*self._changed, *run.changes]
        return outcome


def _ending(run: ScriptRun) -> Outcome | None:
    """Unless it ran to its end, with no fault."""
    if run.fault:
        return Outcome("failed", run.fault)
    if run.verdict.outcome != "passed":
        return Outcome("skipped", run.verdict.message + _last_output(run))
    return None


def _last_output(run: ScriptRun) -> str:
    lines = [f"\n  {line[-300:]}" for line in run.output.strip().splitlines()[-5:]]
    return "".join(["\nits last output:", *lines]) if lines else ""
