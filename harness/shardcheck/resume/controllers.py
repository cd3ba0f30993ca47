"""Answers the ranks of one run as they pause: what to record, and when to stop."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardcheck.launch.driver import Follower
from shardcheck.protection import Protection
from shardcheck.protocol.messages import Exited, Message
from shardcheck.protocol.resume import NextStep, RecordStep, Saving
from shardcheck.protocol.scripts import Halt, Paused, Proceed, Resize, Spawn
from shardcheck.resume import checkpoint_files

_PATIENCE = 20.0
"""For a rank that does not come, as one that has run out of batches."""
_MOST_FALSE_STARTS = 3
"""An average of the weights may ask for their state at every step."""
_LEAST_BYTES, _MOST_LOOKS = 2**16, 100


class RunController(Follower):
    """Has a run record its first steps, and stops it. Subclasses wait for a save."""

    lists_writes = True

    def __init__(self, size: int, steps: int, save: "Save | None" = None) -> None:
        """It starts on the files of a `save`."""
        self.size, self._steps, self._start = size, steps, save
        self.pauses: list[dict[int, NextStep]] = []
        """For each step, by rank."""
        self.has_stopped_it = self.has_read = self.was_cut = False
        self._waiting: dict[int, NextStep] = {}
        self._since = 0.0

    @contextmanager
    def during(self, protection: Protection) -> Iterator[None]:
        self.protection = protection
        if self._start:
            self._start.copy.restore(protection)
        saved = map(protection.outside, self._start.stamps if self._start else ())
        with checkpoint_files.noting_reads(saved) as reads:
            yield
        self.has_read = bool(reads)
        self._end()

    def hear(self, rank: int, message: Message) -> Message | None:
        match message:
            case Paused(NextStep() as step):
                self._waiting[rank], self._since = step, time.monotonic()
            case Spawn(size) | Resize(size):
                self.size = size
            case Exited(code=code):
                self.was_cut |= code == -signal.SIGXFSZ
        is_late = time.monotonic() - self._since > _PATIENCE
        if not self._waiting or (len(self._waiting) < self.size and not is_late):
            return None
        self.pauses.append(self._waiting)
        self._waiting, (order, last_step) = {}, self._decide(len(self.pauses))
        self.has_stopped_it = len(self.pauses) > last_step
        return Halt() if self.has_stopped_it else Proceed(order)

    def _decide(self, step: int) -> tuple[RecordStep | None, int]:
        """What to record, and the last step to take."""
        return RecordStep(follows_a_save=step == 1), self._steps

    def _end(self) -> None:
        """While the run's files are still there."""


@dataclass
class Save:
    """A checkpoint that was written in the middle of training."""

    step: int
    """The first one after it."""
    stamps: checkpoint_files.Stamps
    with_weights: list[Path]
    has_optimizer: bool
    copy: checkpoint_files.FileSnapshot


class UntilSaved(RunController):
    """Lets the first run go on to a save, preferring one with the optimizer's state."""

    def __init__(self, size: int, steps: int, most_steps: int, folder: Path) -> None:
        super().__init__(size, steps)
        self._most_steps, self._folder = most_steps, folder
        self.save: Save | None = None
        self.saves_at_its_end = False
        self._old: checkpoint_files.Stamps = {}
        self._starts: list[int] = []
        """The steps at which the state has been recorded, as a save may have begun."""

    def _decide(self, step: int) -> tuple[RecordStep | None, int]:
        pauses = self.pauses[-1].values()
        asked = {pause.saving for pause in pauses} - {Saving.NOTHING}
        if step == 1:
            self._old = checkpoint_files.stamps(self.protection)
        elif self._wants_a_save():
            self._look_for_a_save(step, [*self._starts, step])
            is_likely = Saving.OPTIMIZER in asked or (
                asked and len(self._starts) < _MOST_FALSE_STARTS
            )
            if (self.save and self.save.step == step) or (is_likely and self._wants_a_save()):
                self._starts.append(step)
        limit = self._most_steps + self._steps
        if self.save:
            limit = self.save.step + self._steps - 1
            if self._wants_a_save():
                limit = max(limit, min(4 * self.save.step + 20, self._most_steps))
        records = any(step < start + self._steps for start in self._starts)
        return RecordStep(step in self._starts) if records else None, limit

    def _wants_a_save(self) -> bool:
        has_state = any(pause.has_optimizer_state for pause in self.pauses[-1].values())
        return not self.save or (has_state and not self.save.has_optimizer)

    def _look_for_a_save(self, now: int, steps: list[int]) -> None:
        """One that another process writes may land after later steps, or at the end: `now` is 0."""
        outside, new = (
            self.protection.outside,
            self._new_saves(checkpoint_files.stamps(self.protection)),
        )
        if not new:
            return
        stamps: checkpoint_files.Stamps = {}
        for _ in range(_MOST_LOOKS):  # More files may follow, and a log may never stop.
            time.sleep(0.05)
            before, stamps = stamps, checkpoint_files.stamps(self.protection)
            if _of(before, new) == _of(stamps, new):
                break
        new = self._new_saves(stamps)
        self._old |= new
        for step in sorted({*steps}, reverse=True)[:4]:
            probes = {probe for pause in self.pauses[step - 1].values() for probe in pause.probes}
            if with_weights := [
                path for path in new if checkpoint_files.contains(outside(path), probes)
            ]:
                break
        else:  # They may be compressed, or laid out otherwise.
            step, with_weights = now, []
            elements = max(pause.elements for pause in self.pauses[-1].values())
            if not now or sum(size for size, _ in new.values()) < max(elements, _LEAST_BYTES):
                return
        has_optimizer = any(
            pause.saving == Saving.OPTIMIZER for pause in self.pauses[step - 1].values()
        )
        if not self.save or has_optimizer:
            copy = checkpoint_files.FileSnapshot.of(self.protection, self._folder / f"files{now}")
            self.save = Save(step, new, with_weights, has_optimizer, copy)

    def _new_saves(self, stamps: checkpoint_files.Stamps) -> checkpoint_files.Stamps:
        changed = dict(stamps.items() - self._old.items())
        return {
            p: s
            for p, s in changed.items()
            if checkpoint_files.is_whole_save(self.protection.outside(p))
        }

    def _end(self) -> None:
        if self.pauses and not self.save:
            self.saves_at_its_end = bool(self._new_saves(checkpoint_files.stamps(self.protection)))
            if self._starts:
                self._look_for_a_save(0, self._starts)


def _of(stamps: checkpoint_files.Stamps, saved: checkpoint_files.Stamps) -> checkpoint_files.Stamps:
    """Those beside a save, which may still be growing."""
    folders = {path.parent for path in saved}
    return {path: stamp for path, stamp in stamps.items() if path.parent in folders}


class UntilCut(RunController):
    """Lets a run go on until it is killed in its next save."""

    def __init__(self, size: int, steps: int, save: Save, folder: Path) -> None:
        super().__init__(size, steps, save)
        self._folder = folder

    def _decide(self, step: int) -> tuple[RecordStep | None, int]:
        return None, self._steps

    def _end(self) -> None:
        self.stamps = checkpoint_files.stamps(self.protection)
        self.copy = checkpoint_files.FileSnapshot.of(self.protection, self._folder / "cut")
