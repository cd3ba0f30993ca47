"""The runs of `shardcheck resume`: up to a save, from it, and from one that was cut short."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count as numbers
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardcheck.compare.store import Store
from shardcheck.launch.scripts import ScriptLauncher, ScriptRun
from shardcheck.protection import protected, scratch
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import RunScript
from shardcheck.protocol.wording import count, first_line
from shardcheck.resume import checkpoint_files
from shardcheck.resume.comparison import RecordedSteps, ResumeFindings
from shardcheck.resume.controllers import RunController, UntilCut, UntilSaved
from shardcheck.resume.judging import judge
from shardcheck.verdict.outcome import Outcome
from shardcheck.verdict.stacks import short_path

PLACEHOLDER = "{checkpoint}"
_NO_LATER_SAVE = "--interrupt: the resumed run reached no later save. Let it train for longer."
_WRONG_PATH = ("IsADirectoryError", "NotADirectoryError", "FileNotFoundError")


@dataclass
class _ResumedRun:
    """One start on a checkpoint."""

    run: ScriptRun
    steps: RecordedSteps
    has_read: bool


@dataclass
class ResumeRuns:
    """Runs the script up to a save, and again from it. No run changes a file."""

    launcher: ScriptLauncher
    request: RunScript
    backend: BackendInfo
    resume_arguments: list[str]
    resume_size: int | None
    steps: int
    most_steps: int
    is_exact: bool = False
    interrupts: bool = False
    say: Callable[[str], object] = lambda text: None

    def check(self) -> Outcome:
        with scratch.folder() as folder:
            self._store, self._names, self.size = (
                Store(str(folder)),
                numbers(),
                self.launcher.node.size,
            )
            return self._check()

    def _check(self) -> Outcome:
        controller = UntilSaved(
            self.most_steps, self._store.folder, *self._basics("the first run", self.size)
        )
        run, name, _ = self._run(controller, self.request)
        self.size, save = run.size, controller.save
        records = self._records(name, save.step, run.size) if save else []
        if not (save and records):
            return run.ending() or Outcome("skipped", self._why_no_save(run, controller))
        self._save, self._first = save, RecordedSteps(save.step, records, controller.pauses)
        self._follows = [f"{name}{save.step + at}" for at in range(len(records))]
        resumed = self._resume_from_any_path()
        has_ended = not controller.has_stopped_it and run.verdict.outcome == "passed"
        outcome = self._judge(resumed, has_ended)
        if self.interrupts and outcome.outcome != "skipped" and resumed.steps.records:
            outcome = self._interrupt(outcome, resumed)
        warnings = [*run.notes.get("warning", ()), first_line(run.fault)]
        outcome.lists["changed"] = (
            run.notes.get("changed", []) if outcome.outcome == "passed" else []
        )
        outcome.lists["warning"] = list(filter(None, warnings))
        return outcome

    def _basics(self, what: str, size: int, steps: int | None = None) -> tuple[Any, ...]:
        self.say(f"{what}: starting")

        def show(step: int) -> None:
            if step == 1 or step % 25 == 0:
                self.say(f"{what}: step {step}")

        return size, steps or self.steps, show

    def _run(
        self,
        controller: RunController,
        request: RunScript,
        start: checkpoint_files.FileSnapshot | None = None,
        **options: Any,
    ) -> tuple[ScriptRun, str, bool]:
        """With the name of its records, and whether it has read the checkpoint."""
        name, launcher = (
            f"run{next(self._names)}.",
            replace(self.launcher, on_message=controller.hear),
        )
        launcher.may_resize &= not (start and self.resume_size)
        observes = {"folder": str(self._store.folder), "name": name, **options}
        most = self.most_steps + 2 * self.steps + 2
        request = replace(request, observes=observes, observer="shardcheck.resume.rank", steps=most)
        shared = [self._store.folder, launcher.server.scratch]  # type: ignore[attr-defined]
        with protected(shared, self.request.allows_writes, lists_writes=True) as protection:
            if start:
                start.restore(protection)
            controller.begin(protection)
            with checkpoint_files.noting_reads(
                map(protection.outside, self._save.stamps if start else ())
            ) as reads:
                run = launcher.run(self.backend, controller.size, request, protection)
            if controller.has_stopped_it:
                run.allow_unmatched_collectives()
            controller.end()
        return run, name, bool(reads)

    def _records(self, name: str, start: int, size: int) -> list[Any]:
        steps = (self._store.load(f"{name}{step}") for step in range(start, start + self.steps))
        return list(takewhile(lambda ranks: len(ranks) == size, steps))

    def _why_no_save(self, run: ScriptRun, controller: UntilSaved) -> str:
        if not (taken := len(controller.pauses)):
            return f"the script never steps: no torch.optim optimizer does{run.last_output()}"
        advice = "Shorten its interval between saves, so that it saves and then trains on"
        if controller.has_stopped_it:
            advice += ", or raise --save-within"
            return f"the script saved nothing within {self.most_steps} steps. {advice}."
        if controller.saves_at_its_end or controller.save:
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
        return [path for path in (*paths, folder.parent) if path.suffix != ".distcp"]

    def _resume_from_any_path(self) -> _ResumedRun:
        """If the script takes none of them, what it did with the likeliest counts."""
        paths, tries = self._checkpoints(), []
        for path in paths:
            self._path = path
            tries.append(resumed := self._resume("the resumed run", self._save.copy))
            if resumed.has_read and not any(e in resumed.run.verdict.text for e in _WRONG_PATH):
                return resumed
        self._path = paths[0]
        return tries[0]

    def _resumed_request(self) -> RunScript:
        more = [word.replace(PLACEHOLDER, str(self._path)) for word in self.resume_arguments]
        devices = self.request.devices and (self.resume_size or self.request.devices)
        return replace(self.request, arguments=[*self.request.arguments, *more], devices=devices)

    def _resumed_size(self) -> int:
        """A script that starts its own ranks is started as it was."""
        return self.launcher.node.size if self.request.devices else self.resume_size or self.size

    def _resume(self, what: str, start: checkpoint_files.FileSnapshot) -> _ResumedRun:
        controller = RunController(*self._basics(what, self._resumed_size()))
        follows = self._follows if self.resume_size in (None, self.size) else []
        run, name, has_read = self._run(controller, self._resumed_request(), start, follows=follows)
        steps = RecordedSteps(self._save.step, self._records(name, 1, run.size), controller.pauses)
        return _ResumedRun(run, steps, has_read)

    def _judge(self, resumed: _ResumedRun, first_has_ended: bool) -> Outcome:
        run, records = resumed.run, resumed.steps.records
        start = f"{short_path(str(self._path))}, saved after step {self._save.step - 1}"
        found = judge(self._first, resumed.steps) if records else ResumeFindings()
        if run.verdict.outcome == "skipped":
            return Outcome("skipped", f"the resumed run: {run.verdict.message}{run.last_output()}")
        if not resumed.has_read and (found.has_other_weights or not records):
            return Outcome("skipped", _loaded_nothing(start, run))
        if run.verdict.outcome == "failed":
            found.faults.append(f"the resumed run failed: {run.verdict.text}")
        elif run.size == self.size:
            found.faults += self._other_length(resumed, first_has_ended)
        elif not records:
            return Outcome("skipped", f"the resumed run takes no step{run.last_output()}")
        return self._conclude(found, f"{start}, on {count(run.size, 'rank')} of {run.backend.name}")

    def _other_length(self, resumed: _ResumedRun, first_has_ended: bool) -> list[str]:
        taken, wanted = len(resumed.steps.records), len(self._first.records)
        if taken < wanted:
            more = f"{'' if first_has_ended else 'at least '}{wanted} more"
            output = "" if taken else resumed.run.last_output()
            text = f"the resumed run ends after {count(taken, 'step')}, and the first took {more}"
            return [text + output]
        if taken > wanted and first_has_ended:
            return [f"the resumed run goes on after {count(wanted, 'step')}, where the first ended"]
        return []

    def _conclude(self, found: ResumeFindings, start: str) -> Outcome:
        notes, faults = found.notes, found.faults
        if found.random and (faults or self.is_exact):
            faults.append(found.random)
        elif found.random:
            notes.append(f"{found.random}. Many scripts accept that; --exact does not.")
        if faults:
            return Outcome("failed", "\n".join([f"it does not resume from {start}", *faults]))
        lists = {"compared": [", ".join(dict.fromkeys(found.compared))], "note": notes}
        return Outcome(
            "passed", f"it resumes from {start}", lists | {"not compared": found.not_compared}
        )

    def _interrupt(self, outcome: Outcome, resumed: _ResumedRun) -> Outcome:
        """The resumed run is killed in its next save. It must then start as it did before."""
        basics = self._basics("the run that is cut short", self._resumed_size(), self.most_steps)
        controller = UntilCut(self._store.folder, *basics)
        share = min(1, self.size / resumed.run.size) / 2  # More ranks write smaller files.
        size = int(max(self._save.stamps.values())[0] * share)
        cuts = size, not self._save.has_optimizer
        run, _, _ = self._run(controller, self._resumed_request(), self._save.copy, cuts=cuts)
        full = [path for path, (length, _) in controller.stamps.items() if length == size]
        cut = [
            path for path in full if checkpoint_files.starts_as_a_save(controller.copy.kept(path))
        ]
        if full and not cut:
            return _and_also(outcome, "skipped", f"--interrupt: {full[0]} was cut, not a save")
        if not (cut or "SIGXFSZ" in run.verdict.text):
            return _and_also(outcome, "skipped", _NO_LATER_SAVE)
        when = f"killed as it wrote {short_path(str(cut[0]))}" if cut else "killed in a save"
        again = self._resume("the run after that", controller.copy)
        if again.run.verdict.outcome != "passed" and not again.steps.records:
            how = f"cannot start again: {again.run.verdict.text}"
        elif not again.steps.records:
            how = "takes no step when it starts again"
        elif faults := judge(replace(resumed.steps, start=1), again.steps).faults:
            how = f"does not start from its last whole checkpoint: {faults[0]}"
        else:
            outcome.lists.setdefault("note", []).append(
                f"{when}, it resumes from the earlier checkpoint"
            )
            return outcome
        advice = "write to a temporary name and rename it, and remove the old checkpoint only then"
        return _and_also(outcome, "failed", f"{when}, the script {how}\n  {advice}")


def _loaded_nothing(checkpoint: str, run: ScriptRun) -> str:
    ending = f"\nit ended so: {run.verdict.message}" if run.verdict.outcome == "failed" else ""
    return (
        f"the second run loaded nothing: it never read {checkpoint}. Give the arguments that make "
        f'the script resume, as in --resume-args "--resume {PLACEHOLDER}".{ending}'
    )


def _and_also(outcome: Outcome, verdict: str, text: str) -> Outcome:
    if outcome.outcome == "failed":
        return replace(outcome, text=f"{outcome.text}\n{text}")
    return Outcome(verdict, f"{text}\napart from that, {outcome.text}")
