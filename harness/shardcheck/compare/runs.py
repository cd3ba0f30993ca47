"""The runs of a comparison, and which of them are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count as numbers
from typing import Any

import torch

from shardcheck.compare import comparison
from shardcheck.compare.outcome import CompareOutcome, Steps, cannot_tell, other_length
from shardcheck.compare.store import Store
from shardcheck.launch.scripts import ScriptLauncher, ScriptRun
from shardcheck.oracle.differences import CERTAIN, NOISY
from shardcheck.oracle.findings import Difference, Measure
from shardcheck.oracle.rules import report
from shardcheck.oracle.tolerance import jitter_for, rounding
from shardcheck.protection import protected, scratch
from shardcheck.protocol.capabilities import backend_for
from shardcheck.protocol.messages import BackendInfo, Message
from shardcheck.protocol.scripts import TAKES_TURNS, RunScript, Stepped
from shardcheck.protocol.triage import Triage
from shardcheck.protocol.wording import count, first_line
from shardcheck.triage import report as triage
from shardcheck.triage.report import TriageEvidence

_OF_THE_BATCH = ("input", "batch size", "share of samples", "lost mask", "other draws")
_OF_THE_STEP = ("activation", "gradient", "slope", "clipping norm", *_OF_THE_BATCH)
"""The differences from the joined step that the mean of one-process runs might not have."""


@dataclass
class RunConfig:
    """The backend, size and arguments of the ranks, or of the reference."""

    backend: BackendInfo
    size: int
    arguments: list[str]

    def __str__(self) -> str:
        return f"{count(self.size, 'rank')} of {backend_for(self.backend, self.size).name}"


@dataclass
class _ReferenceRun:
    """How it ended, its records, and the options that it ran with."""

    run: ScriptRun
    records: comparison.Run
    options: dict[str, Any]

    def __bool__(self) -> bool:
        return bool(self.records) and self.run.verdict.outcome == "passed"

    def fact(self, name: str) -> Any:
        return self.records[-1][0].facts[name]


@dataclass
class CompareRuns:
    """Runs the ranks, and then the reference as often as needed, each on the same files."""

    launcher: ScriptLauncher
    request: RunScript
    judged: RunConfig
    reference: RunConfig
    say: Callable[[str], object] = lambda text: None
    _changed: list[str] = field(default_factory=list)
    _evidence: TriageEvidence = field(default_factory=TriageEvidence)

    def compare(self) -> CompareOutcome:
        ignored = [f"{check}, because of --ignore" for check in self.request.ignored]
        if self.request.seed is not None:  # It could hide a fault, so first go without.
            unseeded = replace(
                self, request=replace(self.request, seed=None), _changed=[]
            ).compare()
            if unseeded.outcome == "failed":
                return unseeded
            self.request = replace(self.request, ignored=[*self.request.ignored, "batches"])
            self._changed.append("every rank was seeded, by --seed")
        with scratch.folder() as folder:
            self._store, self._names = Store(str(folder)), numbers()
            outcome = self._compare()
            if outcome.outcome == "failed" and self.judged.backend.device_type != "cpu":
                self._triage(outcome)
        if outcome.outcome == "passed":
            outcome.not_compared += [*self._ranks.notes.get("not checked", ()), *ignored]
            outcome.changed += [*self._changed, *self._ranks.notes.get("changed", ())]
        return outcome

    def _run(
        self, what: str, side: RunConfig, request: RunScript, is_fresh: bool = False
    ) -> ScriptRun:
        def show_progress(rank: int, message: Message) -> None:
            self._evidence.take(rank, message)
            if isinstance(message, Stepped) and not (rank or message.optimizer):
                self.say(f"{what}: step {message.step} of {request.steps}")

        self.say(f"{what}: starting")
        launcher = replace(self.launcher, on_message=show_progress)
        launcher.is_fresh &= is_fresh
        launcher.may_resize &= is_fresh
        shared = [self._store.folder, launcher.server.scratch]  # type: ignore[attr-defined]
        with protected(shared, self.request.allows_writes) as protection:
            request = replace(request, arguments=side.arguments)
            return launcher.run(side.backend, side.size, request, protection)

    def _compare(self) -> CompareOutcome:
        observes = {"folder": str(self._store.folder), "steps": self.request.steps}
        run = self._run("the ranks", self.judged, replace(self.request, observes=observes), True)
        self._ranks, self.judged = run, replace(self.judged, size=run.size)
        records = comparison.load(self._store, "ranks")
        self._records = [step for step in records if not run.fault or len(step) == len(records[0])]
        is_void = run.invariants.kind in ("never initialised", "not finite", "stale optimizer")
        if (
            run.verdict.outcome == "skipped"
            or not self._records
            or (is_void and run.invariants.fault_step == 1)
        ):
            text = "the script never steps: no torch.optim optimizer does"
            outcome = _ending(run) or cannot_tell("never steps", text + run.last_output())
        elif self.judged == self.reference or not (run.collectives or self._differs_otherwise()):
            why = (
                "the reference is this very run"
                if run.size == self.reference.size
                else "the ranks never communicate, so each is the reference again"
            )
            text = f"{why}, on {self.reference.backend.name}, so the two could not have differed"
            outcome = _ending(run) or cannot_tell("same run", text)
        else:
            outcome = self._against_the_reference()
        outcome.warnings += run.notes.get("warning", ())
        return outcome

    def _triage(self, outcome: CompareOutcome) -> None:
        """The device may be at fault, and not the script."""
        request = replace(self.request, triage=Triage())
        run = self._run("the ranks again, with each operator checked", self.judged, request)
        if found := self._evidence.first(run.fault):
            lines, outcome.cause = triage.found(*found), found[1].cause
            lines.append("  its reproduction is in the results, and on their page")
            outcome.reproduction = found[1].reproduction
        else:
            is_alike = (
                run.verdict.outcome == "passed" or run.verdict.where == self._ranks.verdict.where
            )
            meaning = "That points to the script, ordering or memory."
            lines = self._evidence.nothing_found(meaning, "" if is_alike else run.verdict.message)
        outcome.text = "\n".join([outcome.text, *lines])

    def _differs_otherwise(self) -> bool:
        return replace(self.judged, size=0) != replace(self.reference, size=0)

    def _run_reference(self, what: str, **options: Any) -> _ReferenceRun:
        """A reference is never compiled, so that the compiler's faults cannot cancel out."""
        name, seed = f"run{next(self._names)}.", self._store.load("seed")[0]
        observes = {"folder": str(self._store.folder), "name": name, **options}
        request = replace(self.request, observes=observes, compiles=False, seed=seed)
        request.keeps_to_one_rank = self.reference.size == 1
        run = self._run(what, self.reference, request)
        return _ReferenceRun(run, comparison.load(self._store, name), options)

    def _joined(self, **options: Any) -> _ReferenceRun:
        joined = self._run_reference("the reference", **options)
        if joined.run.verdict.message == TAKES_TURNS:
            joined = self._run_reference(
                "the reference, on one batch after another", in_turn=True, **options
            )
        return joined

    def _against_the_reference(self) -> CompareOutcome:
        joined, first = self._joined(), None
        if not joined and self.reference.size == 1:
            first = self._run_reference("the reference, on the first rank's batches", share=0)
        if (
            not (joined or first)
            and not self.request.devices
            and self.judged.size > self.reference.size
        ):
            self.request = replace(
                self.request, devices=self.judged.size
            )  # Some insist on several.
            self._changed.append(f"the reference was told of {self.judged.size} devices")
            outcome = self._against_the_reference()
            return (
                self._without_reference(joined)
                if outcome.text.startswith("the script runs on")
                else outcome
            )
        if not (joined or first):
            return self._without_reference(joined)
        steps = self._steps(joined) if joined else None
        if steps and steps.difference and steps.difference.kind == "batch size":
            # The data comes from no loader and is not uploaded, so take it as it enters the model.
            again = self._joined(at_entry=True)
            if again and not (entered := self._steps(again)).difference:
                joined, steps = again, entered
        if steps and not (steps.is_gross or steps.activation()):
            self._allow_for_noise(steps, joined)
        reference_run = joined or first
        assert reference_run
        changes = reference_run.run.notes.get("changed", ())
        self._changed += [
            text for text in changes if not text.startswith(('"cuda"', "torch.cuda", "pin_"))
        ]
        self._shares = shares = len({*reference_run.fact("shares").values()})
        may_interact = shares > 1 and self.reference.size == 1 and "in_turn" not in joined.options
        if not steps or (
            may_interact and steps.difference and steps.difference.kind in _OF_THE_STEP
        ):
            return self._against_the_mean(joined, steps, first, shares)
        return self._verdict(steps, joined)

    def _steps(self, reference_run: _ReferenceRun) -> Steps:
        self.say("comparing")
        found = list(comparison.against(self._records, reference_run.records))
        return Steps(
            found, comparison.trained(reference_run.records), reference_run.fact("has grown")
        )

    def _allow_for_noise(self, steps: Steps, reference_run: _ReferenceRun) -> None:
        """The reruns' noise is part of the tolerance. It only widens it, so a pass needs none."""
        for sign in () if steps.reruns else (1, -1):
            is_open = (
                steps.difference and steps.difference.kind not in CERTAIN and not steps.unrepeatable
            )
            if is_open and not (sign < 0 and steps.is_gross):
                options = reference_run.options | {"jitter": sign * jitter_for(steps.dtype)}
                rerun = self._run_reference(
                    "the reference again, to measure its rounding", **options
                )
                steps.allow_for(
                    list(comparison.against(rerun.records, reference_run.records)),
                    rerun.run.verdict.message,
                )

    def _against_the_mean(
        self, joined: _ReferenceRun, whole: Steps | None, first: _ReferenceRun | None, number: int
    ) -> CompareOutcome:
        """That of one-process runs, each on one rank's batches."""
        shares = [first] if first else []
        for at in range(len(shares), number):
            shares.append(
                self._run_reference(f"the reference, on share {at + 1} of {number}", share=at)
            )
            if not shares[-1]:
                return (
                    self._verdict(whole, joined) if whole else self._without_reference(shares[-1])
                )
        runs = [each.records for each in shares]

        def mean(weights: list[list[float]]) -> Steps:
            found = list(comparison.against_the_mean(self._records, runs, weights))
            return Steps(found, comparison.trained(runs[0]), has_grown=True)

        even = [[1 / number] * number] * len(self._records)
        is_other_batch = whole and whole.difference and whole.difference.kind in _OF_THE_BATCH
        if whole is None or is_other_batch or (joined.fact("has padded") and whole.activation()):
            return self._without_a_joined_step(mean, even, shares, whole, joined)
        at = whole.failed_at - 1
        weights, left = comparison.fitted_weights(
            [joined.records[at][0]], [run[at][0] for run in runs if run[at:]]
        )
        is_summed = sum(weights) > math.sqrt(number)
        # A loss that is divided by the size of the whole batch is summed over the ranks.
        steps = mean(
            [[1.0] * number] * len(even) if is_summed and not joined.fact("has grown") else even
        )
        by_weights = not whole.activation() and left < max(1e-3, 3 * rounding(whole.dtype))
        if steps.difference and not whole.activation():
            return self._verdict(whole, joined)
        if steps.difference:
            self._allow_for_noise(whole, joined)
            is_plainer = not whole.difference or (steps.activation() and not whole.unrepeatable)
            return self._verdict(whole, joined) if is_plainer else self._verdict(steps, shares[0])
        if by_weights and max(weights) - min(weights) > max(1e-3, rounding(whole.dtype)) * max(
            weights
        ):
            self._allow_for_noise(whole, joined)
            return (
                self._unequal_means(whole.failed_at, weights)
                if whole.difference
                else self._verdict(whole, joined)
            )
        note = f"the samples of a batch interact in {whole.activation() or 'the loss'}"
        if by_weights:
            note = "the loss grows with the size of a batch"
        outcome = self._verdict(steps, shares[0])
        outcome.notes.append(
            f"{note}, so the step is the mean of each rank's own, and not one process's on all "
            "their samples"
        )
        return outcome

    def _without_a_joined_step(
        self,
        mean: Callable[..., Steps],
        even: list[list[float]],
        shares: list[_ReferenceRun],
        whole: Steps | None,
        joined: _ReferenceRun,
    ) -> CompareOutcome:
        """The numbers of targets in the loss then say how a joined step would weigh the ranks."""
        counts = [
            [step[0].facts["targets"] or 1 for step in steps]
            for steps in zip(*(s.records for s in shares), strict=False)
        ]
        weights = [[n / sum(step) for n in step] for step in counts]
        steps = mean(weights)
        if steps.difference and weights != even[: len(weights)] and not mean(even).difference:
            return self._unequal_means(steps.failed_at, weights[steps.failed_at - 1])
        if whole and steps.difference and steps.difference.kind in _OF_THE_BATCH:
            return self._verdict(whole, joined)
        if steps.difference and steps.difference.kind == "gradient":
            at, unknown = steps.failed_at - 1, "no joined step can show whether those are right"
            fitted, left = comparison.fitted_weights(
                [*self._records[at].values()], [each.records[at][0] for each in shares]
            )
            near = max(1e-3, 3 * rounding(steps.dtype))
            if left < near and abs(sum(fitted) - 1) < near and not self._ranks.fault:
                text = f"the ranks weigh their batches {_listed(fitted)}, and {unknown}"
                return cannot_tell("no joined step", text)
        outcome = self._verdict(steps, shares[0])
        why = first_line(joined.run.verdict.message) or "its inputs were not the ranks'"
        if outcome.outcome == "passed" and shares[0].fact("has shrunk"):
            text = (
                "the script expects the whole batch in one process, so only a joined one can show "
                "whether its loss has the right scale, and that did not work"
            )
            return cannot_tell("no joined step", f"{text}: {why}")
        outcome.notes.append(
            f"the reference ran each rank's batch by itself, since a joined one did not work: {why}"
        )
        return outcome

    def _unequal_means(self, step: int, weights: list[float]) -> CompareOutcome:
        text = (
            "the gradient is a mean of unequal means: each rank's loss counts equally, but one "
            f"process would weigh them {_listed(weights)}, as "
            "when they have unequal numbers of tokens; a mean of their means is not the mean over "
            "all"
        )
        return CompareOutcome(
            "failed", report(Difference("unequal means", text), when=f"step {step}")
        )

    def _verdict(self, steps: Steps, reference_run: _ReferenceRun) -> CompareOutcome:
        self._allow_for_noise(steps, reference_run)
        found, run = steps.difference, self._ranks
        tries = partial(self._microbatches, steps.failed_at)
        if found and steps.unrepeatable:
            return _ending(run) or CompareOutcome("skipped", report(steps.unrepeatable))
        # Ranks that disagree show more than a reference does, which may share rank 0's fault.
        own = run.invariants
        is_known = found and (0 < own.fault_step < steps.failed_at or found.kind == own.kind)
        if found and found.is_fault and not is_known:
            texts = [
                steps.report(tries),
                "" if found.kind in NOISY and own.kind != "same batch" else own.fault,
            ]
            return CompareOutcome("failed", "\n\n".join(filter(None, texts)), steps.rows())
        if found or run.fault:
            return _ending(run) or CompareOutcome("skipped", steps.report(tries))
        taken, wanted, most = (
            len(self._records),
            len(reference_run.records),
            self.request.steps or 0,
        )
        if taken < wanted and reference_run.fact(
            "has ended"
        ):  # Its own loader would have had more.
            wanted = taken
        may_differ = taken > wanted and self.judged.arguments != self.reference.arguments
        return other_length(taken, wanted, most, may_differ) or steps.conclusion(most)

    def _microbatches(self, step: int, measure: Measure) -> list[list[float]]:
        """Each share runs by itself, since the script would cut a joined batch elsewhere."""
        if len(self._records[step - 1][0].losses) < 2 or self.reference.size > 1:
            return []
        traced, samples = (measure.name, [at for at, *_ in measure.sample]), []
        for share in range(self._shares):
            run = self._run_reference(
                "the reference again, by microbatch", share=share, traced=traced
            )
            samples.append(run.records[step - 1][0].facts.get("traced", []) if run else [])
        is_even = all(samples) and len({*map(len, samples)}) == 1
        return torch.tensor(samples, dtype=torch.float64).mean(0).tolist() if is_even else []

    def _without_reference(self, reference_run: _ReferenceRun) -> CompareOutcome:
        run = reference_run.run
        why = run.verdict.text if run.verdict.outcome != "passed" else "it never steps there"
        text = f"the script runs on {self.judged}, but not as the reference, on {self.reference}"
        return _ending(self._ranks) or cannot_tell(
            "no reference", f"{text}: {why}{run.last_output()}"
        )


def _listed(weights: list[float]) -> str:
    return " : ".join(f"{weight:.3g}" for weight in weights)


def _ending(run: ScriptRun) -> CompareOutcome | None:
    """Unless it ran to its end, with no fault."""
    if run.fault:
        return CompareOutcome("failed", run.fault)
    return CompareOutcome(ending.outcome, ending.text) if (ending := run.ending()) else None
