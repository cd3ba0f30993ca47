"""Runs the ranks of a comparison, and then each trial that the decision asks for."""

import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from shardcheck.compare import comparison, weighing
from shardcheck.compare.decision import decide
from shardcheck.compare.late_reduction import load_step
from shardcheck.compare.schedule import other_schedule
from shardcheck.compare.trials import Fit, Known, Mean, ReferenceRun, Trial
from shardcheck.launch.control import try_on_one_rank
from shardcheck.launch.driver import Driver, Follower
from shardcheck.launch.one_rank_arguments import OneRankArguments, for_one_rank
from shardcheck.launch.whole_job import run_until_sure, say_how_far
from shardcheck.oracle.differences import NOISY
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.outcome import Outcome, Row, Status
from shardcheck.oracle.rules import report
from shardcheck.oracle.tolerance import too_wide
from shardcheck.protocol.compare import RANKS, RecordComparison, Replay, TakesTurns
from shardcheck.protocol.messages import Message
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.protocol.triage import Triage
from shardcheck.protocol.wording import first_line, some
from shardcheck.scripts.store import Store
from shardcheck.triage import report as triage
from shardcheck.watch import main as watch_main
from shardcheck.watch.run import ScriptRun

_WRONG_RESULTS = {Kind.GRADIENT, Kind.SLOPE, Kind.UNEQUAL_MEANS, Kind.CLIPPING_NORM}
_WITHOUT_AUTOCAST = "autocast was off in a second comparison, since its rounding could hide a fault"
_SHORTEST = 20
"""The fewest steps of a job whose schedule is compared.

In a shorter job, one step more or less moves the schedule too far.
"""


class _Listening(Follower):
    """Keeps what a run says beside its records."""

    def __init__(self) -> None:
        self.evidence, self.takes_turns = triage.TriageEvidence(), False

    def hear(self, rank: int, message: Message) -> None:
        self.evidence.take(rank, message)
        self.takes_turns |= isinstance(message, TakesTurns)


@dataclass
class CompareRuns:
    """Carries out one `shardcheck compare`.

    Each run starts from the same files. `judged` gets the size that the script chose.
    """

    driver: Driver
    request: RunScript
    judged: RunConfig
    reference: RunConfig
    triages: bool = True
    """Whether a failure may be the device's."""
    trusts_the_device: bool = False
    """Whether the reference may run on the ranks' device, where it would share its faults."""
    _records: dict[Replay | None, comparison.Run] = field(default_factory=dict)
    """The records of each run of the reference. The ranks' are under None."""
    _of_no_use: dict[Trial, ReferenceRun] = field(default_factory=dict)
    """The runs that did not get through the first steps, and so are not tried for later ones."""
    _names: Iterator[int] = field(default_factory=count)

    def compare(self) -> Outcome:
        self._typed_reference = self.reference
        if self.request.seed is None:
            return self.compare_once(self.request)
        unseeded = self.compare_once(replace(self.request, seed=None))  # A seed could hide a fault.
        if unseeded.status == Status.FAILED:
            return unseeded
        outcome = self.compare_once(self.request, ignored=("batches",))
        is_passed = outcome.status == Status.PASSED
        return outcome.add(Heading.CHANGED, "every rank was seeded, by --seed" * is_passed)

    def compare_once(self, request: RunScript, ignored: tuple[str, ...] = ()) -> Outcome:
        self._request = replace(request, ignored=[*request.ignored, *ignored])
        run = run_until_sure(self._run_ranks, self._request)
        try_on_one_rank(self.driver, run, self._request, self._typed_reference.arguments)
        self.judged = replace(self.judged, size=run.size)
        self._is_on_a_device = run.backend.device_type != "cpu" and not run.kept_to_host
        numbers = self._store.numbers(RANKS)
        first = [number for number in numbers if number <= (request.steps or 0)]
        outcome = self._decide_first_steps(request, run, first)
        if precise := self._without_autocast(outcome, request, ignored):
            return precise.add(Heading.CHANGED, _WITHOUT_AUTOCAST)
        if job := request.whole_job:
            if outcome.status == Status.PASSED and numbers != first:
                outcome = self._add_later_steps(outcome, request, run, numbers)
            if outcome.status == Status.PASSED:
                outcome = self._add_schedule(outcome, run)
        if outcome.status == Status.FAILED and self.triages and self._is_on_a_device:
            self._triage(outcome, run)
        return say_how_far(outcome, run.reached, job.budget if job else None)

    def _without_autocast(
        self, outcome: Outcome, request: RunScript, ignored: tuple[str, ...]
    ) -> Outcome | None:
        """Compares again in float32, if half precision has shown too little."""
        is_loose = too_wide(row.measure for row in outcome.rows)
        is_unclear = is_loose or {*outcome.found} & {Kind.UNREPEATABLE, Kind.TOO_NOISY}
        records = (record for step in self._records[None] for record in step.values())
        if not (is_unclear and request.autocasts and any(each.has_autocast for each in records)):
            return None
        precise = copy.copy(self).compare_once(replace(request, autocasts=False), ignored)
        # A script may need autocast to run at all, so only a wrong number counts against it.
        is_verdict = precise.status == Status.PASSED or {*precise.found} & {*NOISY, *_WRONG_RESULTS}
        return precise if is_verdict else None

    def _run_ranks(self, request: RunScript) -> ScriptRun:
        self._store = Store(folder := tempfile.mkdtemp(dir=self.driver.folder))
        recorded = replace(request, observes=RecordComparison(folder))
        self._job = request.whole_job
        return self.driver.run("the ranks", self.judged, recorded, Follower())

    def _decide_first_steps(
        self, request: RunScript, run: ScriptRun, numbers: list[int]
    ) -> Outcome:
        """Decides with the first reference that runs. Later runs use that one too."""
        for self.reference, changes in self._references(run):  # noqa: B020
            self._of_no_use = {}
            outcome = self._decide(request, run, numbers)
            if Kind.NO_REFERENCE not in outcome.found:
                return outcome.add(Heading.CHANGED, *(f"the reference got {c}" for c in changes))
        return outcome

    def _references(self, run: ScriptRun) -> Iterator[tuple[RunConfig, list[str]]]:
        """Yields the ways to run the reference, best first, each with its changes to the arguments.

        A card is quicker than the host, but the unsharded model may not fit on it.
        """
        typed = self._typed_reference
        converted = OneRankArguments(typed.arguments)
        if typed.size == 1 and typed.arguments == self.judged.arguments:
            converted = for_one_rank(typed.arguments, run.size, self.driver.folder)
        if self.trusts_the_device and run.size > typed.size == 1 and not run.kept_to_host:
            yield RunConfig(self.judged.backend, 1, converted.arguments), converted.changes
        if converted.changes:
            yield replace(typed, arguments=converted.arguments), converted.changes
        yield typed, []

    def _decide(self, request: RunScript, run: ScriptRun, numbers: list[int]) -> Outcome:
        records = [load_step(self._store, number) for number in numbers]
        records = [step for step in records if not run.fault or len(step) == len(records[0])]
        self._plan = numbers if len(numbers) > (request.steps or 0) else []
        self._records = {None: records}
        known = Known(request, self.judged, self.reference, run, len(records), numbers=self._plan)
        known.results |= self._of_no_use
        while not isinstance(decided := decide(known), Outcome):
            result = known.results[decided] = self._try(decided)
            if isinstance(result, ReferenceRun) and not result:
                self._of_no_use[decided] = result
        return decided

    def _add_later_steps(
        self, first: Outcome, request: RunScript, run: ScriptRun, numbers: list[int]
    ) -> Outcome:
        """One process may meet its epochs elsewhere, so only a wrong result counts against them."""
        later, shown = (
            self._decide(request, run, numbers),
            some([*map(str, numbers[request.steps :])]),
        )
        if later.status == Status.FAILED and {*later.found} <= _WRONG_RESULTS:
            later.rows = [Row(numbers[step - 1], measure) for step, measure in later.rows]
            return later.add(Heading.WARNING, *first[Heading.WARNING])
        if later.status == Status.PASSED:
            return first.add(Heading.COMPARED, f"the gradients of the later steps {shown}")
        why = first_line(later.text)
        return first.add(Heading.NOT_COMPARED, f"the later steps {shown}, but by replicas: {why}")

    def _add_schedule(self, outcome: Outcome, run: ScriptRun) -> Outcome:
        """One process runs the job by itself for this, with its own epochs."""
        is_scheduled = run.reached.has_scheduler or len(run.reached.rates) > 1
        if not is_scheduled or run.reached.has_stopped or run.reached.step < _SHORTEST:
            return outcome
        request = replace(self._as_the_reference(), entry=watch_main.__name__, whole_job=self._job)
        alone = self._run_again(
            "one process, for its schedule", self.reference, request, Follower()
        )
        if alone.reached.has_stopped or alone.verdict.outcome != "passed":
            return outcome.add(Heading.NOT_COMPARED, "the schedule, as one process did not end")
        rates = (each.reached.rate_at_each_step() for each in (run, alone))
        if found := other_schedule(*rates):
            failed = Outcome(Status.FAILED, report(found), [found.kind])
            return failed.add(Heading.WARNING, *outcome[Heading.WARNING])
        return outcome.add(Heading.COMPARED, "the schedule of learning rates, to its end")

    def _try(self, trial: Trial) -> object:
        if isinstance(trial, Replay):
            return self._run_reference(trial)
        shares = [self._records[share] for share in trial.shares]
        match trial:
            case Mean(_, weights):
                return comparison.against_the_mean(self._records[None], shares, weights)
            case Fit(whole, _, step):
                own = [share[step - 1][0] for share in shares if share[step - 1 :]]
                return weighing.fit([*self._records[whole][step - 1].values()], own)

    def _run_again(
        self, what: str, side: RunConfig, request: RunScript, heard: Follower
    ) -> ScriptRun:
        """Runs the script on forked ranks.

        Only the first run needs new interpreters, to be as torchrun's.
        """
        driver = self.driver.with_launcher(is_fresh=False, may_resize=False)
        return driver.run(what, side, request, heard)

    def _as_the_reference(self) -> RunScript:
        """A reference is never compiled, so that the compiler's faults cannot cancel out."""
        return replace(
            self._request,
            compiles=False,
            casts_as_cuda=self._is_on_a_device,
            seed=self._store.load("seed")[0],
            keeps_to_one_rank=self.reference.size == 1,
        )

    def _run_reference(self, replay: Replay) -> ReferenceRun:
        name, heard, plan = f"run{next(self._names)}.", _Listening(), self._plan
        request = replace(
            self._as_the_reference(),
            observes=RecordComparison(str(self._store.folder), name, replay),
            devices=replay.devices or min(self._request.devices, self.reference.size),
            whole_job=replace(self._job, plan=plan) if plan and self._job else None,
        )
        what = _title(replay) + ", for the later steps" * bool(plan)
        run = self._run_again(what, self.reference, request, heard)
        steps = self._store.steps(name)
        if plan:
            steps = list(takewhile(bool, (self._store.load(f"{name}{number}") for number in plan)))
        records = self._records[replay] = steps[: len(plan) or request.steps]
        self.driver.say("comparing")
        if replay.jitter:
            findings = comparison.against(records, self._records[replace(replay, jitter=0.0)])
        else:
            is_whole = replay.share is None and run.verdict.outcome == "passed"
            findings = comparison.against(self._records[None] if is_whole else [], records)
        noted, trained = list(map(comparison.replayed, steps)), comparison.trained(records)
        return ReferenceRun(run, noted, findings, trained, heard.takes_turns)

    def _triage(self, outcome: Outcome, first: ScriptRun) -> None:
        """The device may be at fault, and not the script."""
        request = replace(self._request, entry=watch_main.__name__, triage=Triage(), whole_job=None)
        heard = _Listening()
        what = "the ranks again, with each operator checked"
        run = self._run_again(what, self.judged, request, heard)
        if found := heard.evidence.first(run.fault):
            lines, outcome.cause = triage.found(*found), found[1].cause
            lines.append("  its reproduction is in the results, and on their page")
            outcome.reproduction = found[1].reproduction
        else:
            is_alike = run.verdict.outcome == "passed" or run.verdict.where == first.verdict.where
            meaning = "That points to the script, ordering or memory."
            lines = heard.evidence.nothing_found(meaning, "" if is_alike else run.verdict.message)
        outcome.text = "\n".join([outcome.text, *lines])


def _title(replay: Replay) -> str:
    if replay.jitter or replay.traced:
        why = "to measure its rounding" if replay.jitter else "by microbatch"
        return f"the reference again, {why}"
    if replay.share is not None:
        return f"the reference, on share {replay.share + 1} of the data"
    return f"the reference{', on one batch after another' * replay.in_turn}"
