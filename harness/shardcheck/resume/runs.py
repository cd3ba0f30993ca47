"""The runs of `shardcheck resume`: up to a save, from it, and from one that was cut short."""

import os
from dataclasses import dataclass, replace
from itertools import count as numbers
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardcheck.launch.control import try_on_one_rank
from shardcheck.launch.driver import Driver
from shardcheck.launch.whole_job import run_until_sure, say_how_far
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.outcome import Outcome, Status, cannot_tell
from shardcheck.oracle.rules import report
from shardcheck.protocol.resume import RecordResume
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.protocol.whole_job import Event
from shardcheck.protocol.wording import count, first_line
from shardcheck.resume import checkpoint_files, samples, settings
from shardcheck.resume.comparison import RecordedSteps, ResumeFindings
from shardcheck.resume.controllers import RunController, Save, UntilCut, UntilSaved
from shardcheck.resume.judging import judge
from shardcheck.scripts.store import Store
from shardcheck.verdict.stacks import short_path
from shardcheck.watch.run import ScriptRun

PLACEHOLDER, _STEP = "{checkpoint}", "{step}"
_NO_LATER_SAVE = "--interrupt: the resumed run reached no later save. Let it train for longer."
_MOST_FOLDERS = 2
_WRONG_PATH = ("IsADirectoryError", "NotADirectoryError", "FileNotFoundError")


@dataclass
class _ResumedRun:
    """One start on a checkpoint."""

    run: ScriptRun
    steps: RecordedSteps
    has_read: bool


@dataclass
class ResumeRuns:
    """Runs the script up to a save, and again from it. `side` gets the script's own size."""

    driver: Driver
    request: RunScript
    side: RunConfig
    resume_arguments: list[str]
    resume_size: int | None
    steps: int
    most_steps: float
    is_exact: bool = False
    interrupts: bool = False

    def check(self) -> Outcome:
        self._store, self._names = Store(str(self.driver.folder)), numbers()
        self._started, job = self.side, self.request.whole_job
        assert job
        run = run_until_sure(
            self._run_first, replace(self.request, whole_job=replace(job, checks_saves=True))
        )
        try_on_one_rank(self.driver, run, self.request, self.side.arguments)
        self.side, self._reached = replace(self.side, size=run.size), run.reached
        controller, name = self._first_run
        saves = [save for save in controller.saves if self._records(name, save.step, run.size, 1)]
        if not saves:
            why = self._why_no_save(run, controller)
            return run.ending() or Outcome(Status.NOT_CHECKED, why, [Kind.NO_SAVE])
        outcome = self._check_save(run, saves[0], is_first=True)
        for save in saves[1:] if outcome.status == Status.PASSED and not self.interrupts else ():
            later = self._check_save(run, save, is_first=False)
            if later.status == Status.PASSED:
                outcome.add(Heading.NOTE, f"{later.text} too")
            elif later.status == Status.FAILED:
                outcome = later
            else:
                outcome.add(Heading.NOT_COMPARED, f"a later save: {first_line(later.text)}")
        if outcome.status == Status.PASSED and run.verdict.outcome != "passed":
            outcome = run.ending() or outcome
        if outcome.status == Status.PASSED:
            outcome.add(Heading.CHANGED, *run.under(Heading.CHANGED))
        if saves[0].is_in_place and not self.interrupts:
            text = "the script writes its checkpoint in place, so a kill may leave a part of one"
            outcome.add(Heading.WARNING, report(Difference(Kind.SAVES_IN_PLACE, text)))
        faults = [first_line(run.invariants.fault)]
        outcome.add(Heading.WARNING, *run.under(Heading.WARNING), *faults)
        return say_how_far(outcome, run.reached, job.budget)

    def _run_first(self, request: RunScript) -> ScriptRun:
        """The runs that follow skip no more than this one could."""
        controller = UntilSaved(self.side.size, self.steps, self.most_steps, self.driver.folder)
        run, name = self._run("the first run", controller, self.side, request)
        self._first_run, self.request = (controller, name), request
        return run

    def _check_save(self, run: ScriptRun, save: Save, is_first: bool) -> Outcome:
        controller, name = self._first_run
        self._steps = controller.steps_after(save)
        records = self._records(name, save.step, run.size, self._steps)
        self._save, self._first = save, RecordedSteps(save.step, records, controller.pauses)
        self._follows = [f"{name}{save.step + at}" for at in range(len(records))]
        later = self._reached.rate_at_each_step()[save.step - 1 :]
        has_more = len({*later[len(records) - 1 :]}) > 1 or Event.EPOCH_END in run.reached.events
        goes_on = is_first and has_more and not (run.fault or self.resume_size)
        resumed = self._resume_from_any_path(goes_on)
        has_ended = not run.reached.has_stopped and run.verdict.outcome == "passed"
        has_ended &= run.reached.step < save.step + len(records)
        outcome = self._judge(resumed, has_ended and not controller.has_stopped_it, later)
        if self.interrupts and outcome.status != Status.NOT_CHECKED and resumed.steps.records:
            outcome = self._interrupt(outcome, resumed)
        return outcome

    def _run(
        self,
        what: str,
        controller: RunController,
        side: RunConfig,
        request: RunScript,
        **order: Any,
    ) -> tuple[ScriptRun, str]:
        """Runs the script once, and returns the run with the name of its records."""
        name, driver = f"run{next(self._names)}.", self.driver
        if not isinstance(controller, UntilSaved):
            resizes = driver.launcher.may_resize and not self.resume_size
            driver = driver.with_launcher(may_resize=resizes)
        request = replace(request, observes=RecordResume(str(driver.folder), name, **order))
        run = driver.run(what, side, request, controller)
        if controller.has_stopped_it:
            run.allow_unmatched_collectives()
        return run, name

    def _records(self, name: str, start: int, size: int, most: int) -> list[Any]:
        steps = (self._store.load(f"{name}{step}") for step in range(start, start + most))
        return list(takewhile(lambda ranks: len(ranks) == size, steps))

    def _why_no_save(self, run: ScriptRun, controller: UntilSaved) -> str:
        if not (taken := run.reached.step):
            return f"the script never steps: it updates no parameter{run.last_output()}"
        if controller.has_stopped_it:
            return f"the script saved nothing within {self.most_steps} steps. Raise --save-within."
        if run.reached.has_stopped:
            return f"the script saved nothing within {count(taken, 'step')}. Raise --budget."
        advice = "Have it save in the middle of training too"
        if controller.saves_at_its_end or controller.saves:
            return f"the script saved only at its end, after {count(taken, 'step')}. {advice}."
        return f"the script saved nothing in its {count(taken, 'step')}. {advice}."

    def _checkpoints(self) -> list[Path]:
        """What `{checkpoint}` may stand for, the likeliest first."""
        saved = self._save.stamps
        weights = self._save.with_weights or list(saved)
        file = max(weights, key=lambda path: (saved[path][0] // 1024, saved[path][1]))
        folder = Path(os.path.commonpath([path.parent for path in weights]))
        beside = [path for path in saved if path.is_relative_to(folder)]
        is_whole = len(weights) == len(beside) and file.suffix != ".distcp"
        paths = [file, folder] if is_whole else [folder, file]
        if not any(PLACEHOLDER in word for word in self.resume_arguments):
            return paths[:1]
        # A script may copy its checkpoint to a second folder, as for the best one so far.
        own_folders = sorted({path.parent for path in weights})[:_MOST_FOLDERS]
        paths += [folder.parent, *own_folders]
        return [path for path in dict.fromkeys(paths) if path.suffix != ".distcp"]

    def _resume_from_any_path(self, goes_on: bool) -> _ResumedRun:
        """Tries each path for `{checkpoint}`.

        If the script takes none, the likeliest run counts.
        """
        paths, tries = self._checkpoints(), []
        for path in paths:
            self._path = path
            tries.append(resumed := self._resume("the resumed run", self._save, goes_on=goes_on))
            if resumed.has_read and not any(e in resumed.run.verdict.text for e in _WRONG_PATH):
                return resumed
        self._path = paths[0]
        return tries[0]

    def _resumed(self) -> tuple[RunConfig, RunScript]:
        """A script that starts its own ranks is started as it was."""
        words = (word.replace(_STEP, str(self._save.step - 1)) for word in self.resume_arguments)
        more = [word.replace(PLACEHOLDER, str(self._path)) for word in words]
        devices = self.request.devices and (self.resume_size or self.request.devices)
        size = self._started.size if devices else self.resume_size or self.side.size
        side = RunConfig(self.side.backend, size, [*self.side.arguments, *more])
        return side, replace(self.request, devices=devices)

    def _resume(
        self, what: str, save: Save, jitter: float = 0.0, goes_on: bool = False
    ) -> _ResumedRun:
        side, request = self._resumed()
        controller = RunController(side.size, self._steps, save, goes_on)
        run, name = self._run(what, controller, side, request, follows=self._follows, jitter=jitter)
        steps = RecordedSteps(
            save.step, self._records(name, 1, run.size, self._steps), controller.pauses
        )
        return _ResumedRun(run, steps, controller.has_read)

    def _judge(self, resumed: _ResumedRun, first_has_ended: bool, rates: list[float]) -> Outcome:
        run, records, reruns = resumed.run, resumed.steps.records, list[RecordedSteps]()
        start = f"{short_path(str(self._path))}, saved after step {self._save.step - 1}"
        if run.verdict.outcome == "skipped":
            text = f"the resumed run: {run.verdict.message}{run.last_output()}"
            return Outcome(Status.NOT_CHECKED, text)
        found = judge(self._first, resumed.steps) if records else ResumeFindings()
        while found.jitter:
            what = "the resumed run again, to measure its rounding"
            reruns.append(self._resume(what, self._save, found.jitter).steps)
            found = judge(self._first, resumed.steps, reruns)
        if not resumed.has_read and (found.has_other_weights or not records):
            ending = f"\nit ended so: {run.verdict.message}" * (run.verdict.outcome == "failed")
            text = f"the second run loaded nothing: it never read {start}{ending}"
            return cannot_tell(Kind.LOADED_NOTHING, text)
        if run.verdict.outcome == "failed":
            text = f"the resumed run failed: {run.verdict.text}"
            found.faults.append(Difference(Kind.RESUMED_RUN_FAILS, text))
        elif run.size == self.side.size:
            if text := self._other_length(resumed, first_has_ended):
                found.faults.append(Difference(Kind.OTHER_LENGTH, text))
            elif not found.faults:
                settings.compare_to_the_end(found, self._first, rates, run.reached)
                read = self._reached.samples, self._save.step, run.reached.samples
                found.faults += filter(None, [samples.compare_to_the_end(*read)])
        elif not records:
            return Outcome(Status.NOT_CHECKED, f"the resumed run takes no step{run.last_output()}")
        return self._conclude(found, f"{start}, on {count(run.size, 'rank')} of {run.backend.name}")

    def _other_length(self, resumed: _ResumedRun, first_has_ended: bool) -> str:
        taken, wanted = len(resumed.steps.records), len(self._first.records)
        if taken < wanted:
            more = f"{'' if first_has_ended else 'at least '}{wanted} more"
            text = f"the resumed run ends after {count(taken, 'step')}, and the first took {more}"
            return text + ("" if taken else resumed.run.last_output())
        if taken > wanted and first_has_ended:
            return f"the resumed run goes on after {count(wanted, 'step')}, where the first ended"
        return ""

    def _conclude(self, found: ResumeFindings, start: str) -> Outcome:
        notes, faults, random = found.notes, found.faults, found.random
        if random and (faults or random.is_fault or self.is_exact):
            faults.append(random)
        elif random:
            notes.append(f"{random.text}. Many scripts accept that; --exact does not.")
        if faults:
            kinds = [each.kind for each in faults]
            # A hint is given once, with the last fault of its kind.
            texts = (
                f.text if f.kind in kinds[at:] else report(f) for at, f in enumerate(faults, 1)
            )
            text = "\n".join([f"it does not resume from {start}", *texts])
            return Outcome(Status.FAILED, text, [*dict.fromkeys(kinds)])
        outcome = Outcome(Status.PASSED, f"it resumes from {start}").add(Heading.NOTE, *notes)
        outcome.add(Heading.COMPARED, ", ".join(dict.fromkeys(found.compared)))
        return outcome.add(Heading.NOT_COMPARED, *found.not_compared)

    def _interrupt(self, outcome: Outcome, resumed: _ResumedRun) -> Outcome:
        """The resumed run is killed in its next save. It must then start as it did before."""
        (side, request), save = self._resumed(), self._save
        controller = UntilCut(side.size, save, self.driver.folder)
        share = min(1, self.side.size / resumed.run.size) / 2  # More ranks write smaller files.
        size = int(max(save.stamps.values())[0] * share)
        cuts = {"cuts_at": size, "cuts_weights": not save.has_optimizer}
        self._run("the run that is cut short", controller, side, request, **cuts)
        full = [path for path, (length, _) in controller.stamps.items() if length == size]
        cut = [p for p in full if checkpoint_files.starts_as_a_save(controller.copy.kept(p))]
        if full and not cut:
            text = f"--interrupt: {full[0]} was cut, not a save"
            return _and_also(outcome, Outcome(Status.NOT_CHECKED, text, [Kind.NO_SAVE]))
        if not (cut or controller.was_cut):
            return _and_also(outcome, Outcome(Status.NOT_CHECKED, _NO_LATER_SAVE, [Kind.NO_SAVE]))
        when = f"killed as it wrote {short_path(str(cut[0]))}" if cut else "killed in a save"
        again = self._resume("the run after that", replace(save, copy=controller.copy))
        if again.run.verdict.outcome != "passed" and not again.steps.records:
            how = f"cannot start again: {again.run.verdict.text}"
        elif not again.steps.records:
            how = "takes no step when it starts again"
        elif (
            found := judge(replace(resumed.steps, start=1), again.steps)
        ).faults and not found.jitter:
            how = f"does not start from its last whole checkpoint: {found.faults[0].text}"
        else:
            return outcome.add(Heading.NOTE, f"{when}, it resumes from the earlier checkpoint")
        torn = Difference(Kind.TORN_CHECKPOINT, f"{when}, the script {how}")
        return _and_also(outcome, Outcome(Status.FAILED, report(torn), [torn.kind]))


def _and_also(outcome: Outcome, more: Outcome) -> Outcome:
    found = [*outcome.found, *more.found]
    if outcome.status == Status.FAILED:
        return replace(outcome, text=f"{outcome.text}\n{more.text}", found=found)
    return Outcome(more.status, f"{more.text}\napart from that, {outcome.text}", found)
