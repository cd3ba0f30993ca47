"""Runs the ranks of a comparison, and then each trial that the decision asks for."""

import tempfile
from dataclasses import dataclass, field, replace

from shardcheck.compare import comparison, weighing
from shardcheck.compare.decision import decide
from shardcheck.compare.trials import Fit, Known, Mean, ReferenceRun, Trial
from shardcheck.launch.control import try_on_one_rank
from shardcheck.launch.driver import Driver, Follower
from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.compare import RANKS, RecordComparison, Replay, TakesTurns
from shardcheck.protocol.messages import Message
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.protocol.triage import Triage
from shardcheck.scripts.store import Store
from shardcheck.triage import report as triage
from shardcheck.watch import main as watch_main
from shardcheck.watch.run import ScriptRun


class _Listening(Follower):
    """Keeps what a run says beside its records."""

    def __init__(self) -> None:
        self.evidence, self.takes_turns = triage.TriageEvidence(), False

    def hear(self, rank: int, message: Message) -> None:
        self.evidence.take(rank, message)
        self.takes_turns |= isinstance(message, TakesTurns)


@dataclass
class CompareRuns:
    """Each run starts from the same files. `judged` gets the size that the script chose."""

    driver: Driver
    request: RunScript
    judged: RunConfig
    reference: RunConfig
    triages: bool
    """Whether a failure may be the device's."""
    _records: dict[Replay | None, comparison.Run] = field(default_factory=dict)
    """Of each run of the reference, and under None of the ranks."""

    def compare(self) -> Outcome:
        if self.request.seed is None:
            return self._compare(self.request)
        unseeded = self._compare(replace(self.request, seed=None))  # A seed could hide a fault.
        if unseeded.status == Status.FAILED:
            return unseeded
        outcome = self._compare(self.request, ignored=("batches",))
        is_passed = outcome.status == Status.PASSED
        return outcome.add(Heading.CHANGED, "every rank was seeded, by --seed" * is_passed)

    def _compare(self, request: RunScript, ignored: tuple[str, ...] = ()) -> Outcome:
        self._store = Store(folder := tempfile.mkdtemp(dir=self.driver.folder))
        self._request = replace(request, ignored=[*request.ignored, *ignored])
        recorded = replace(self._request, observes=RecordComparison(folder))
        run = self.driver.run("the ranks", self.judged, recorded, Follower())
        try_on_one_rank(self.driver, run, self._request, self.reference.arguments)
        self.judged, records = replace(self.judged, size=run.size), self._store.steps(RANKS)
        records = [step for step in records if not run.fault or len(step) == len(records[0])]
        self._records = {None: records}
        self._is_on_a_device = run.backend.device_type != "cpu" and not run.kept_to_host
        known = Known(request, self.judged, self.reference, run, len(records))
        while not isinstance(decided := decide(known), Outcome):
            known.results[decided] = self._try(decided)
        if decided.status == Status.FAILED and self.triages:
            self._triage(decided, run)
        return decided

    def _try(self, trial: Trial) -> object:
        if isinstance(trial, Replay):
            return self._run_reference(trial)
        shares = [self._records[share] for share in trial.shares]
        match trial:
            case Mean(_, weights):
                return list(comparison.against_the_mean(self._records[None], shares, weights))
            case Fit(whole, _, step):
                own = [share[step - 1][0] for share in shares if share[step - 1 :]]
                return weighing.fit([*self._records[whole][step - 1].values()], own)

    def _run_again(
        self, what: str, side: RunConfig, request: RunScript, heard: Follower
    ) -> ScriptRun:
        """Only the first run needs new interpreters, to be as torchrun's."""
        driver = self.driver.with_launcher(is_fresh=False, may_resize=False)
        return driver.run(what, side, request, heard)

    def _run_reference(self, replay: Replay) -> ReferenceRun:
        """A reference is never compiled, so that the compiler's faults cannot cancel out."""
        name, heard = f"run{len(self._records)}.", _Listening()
        request = replace(
            self._request,
            observes=RecordComparison(str(self._store.folder), name, replay),
            compiles=False,
            casts_as_cuda=self._is_on_a_device,
            seed=self._store.load("seed")[0],
            devices=replay.devices or self._request.devices,
            keeps_to_one_rank=self.reference.size == 1,
        )
        run = self._run_again(_title(replay), self.reference, request, heard)
        steps = self._store.steps(name)
        records = self._records[replay] = steps[: request.steps]
        self.driver.say("comparing")
        if replay.jitter:
            findings = comparison.against(records, self._records[replace(replay, jitter=0.0)])
        else:
            is_whole = replay.share is None and run.verdict.outcome == "passed"
            findings = comparison.against(self._records[None] if is_whole else [], records)
        noted, trained = list(map(comparison.replayed, steps)), comparison.trained(records)
        return ReferenceRun(run, noted, list(findings), trained, heard.takes_turns)

    def _triage(self, outcome: Outcome, first: ScriptRun) -> None:
        """The device may be at fault, and not the script."""
        request = replace(self._request, entry=watch_main.__name__, triage=Triage())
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
