"""Answers the ranks of one run as they pause: what to record, and when to stop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from shardcheck.launch.driver import Follower
from shardcheck.protection import Protection
from shardcheck.protocol.messages import Exited, Message
from shardcheck.protocol.resume import BatchDigest, NextStep, RecordStep, Saving
from shardcheck.protocol.scripts import Halt, Paused, Proceed, Resize, Spawn
from shardcheck.resume import checkpoint_files

_PATIENCE = 20.0
"""For a rank that does not come, as one that has run out of batches."""
_MOST_FALSE_STARTS = 3
"""An average of the weights may ask for their state at every step."""
_LEAST_BYTES, _MOST_LOOKS = 2**16, 100
_MOST_STEPS = 32
"""The most steps that are recorded after a save, while some optimizer has yet to take one."""
_SKIPPED = NextStep(Saving.NOTHING, BatchDigest(), None, [], 0, False, optimizer=-1)


class RunController(Follower):
    """Has a run record its first steps, and stops it. Subclasses wait for a save."""

    lists_writes = True

    def __init__(
        self, size: int, steps: int, save: "Save | None" = None, goes_on: bool = False
    ) -> None:
        """The run starts on the files of `save`. It ends after `steps`, unless it `goes_on`."""
        self._goes_on = goes_on
        self.size, self._steps, self._start = size, steps, save
        self.pauses: list[dict[int, NextStep]] = []
        """For each step, by rank. A skipped step has blank ones."""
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
        number = max(pause.number for pause in self._waiting.values())
        self.pauses += [dict.fromkeys(self._waiting, _SKIPPED)] * (number - 1 - len(self.pauses))
        self.pauses.append(self._waiting)
        self._waiting, (order, last_step) = {}, self._decide(len(self.pauses))
        self.has_stopped_it = len(self.pauses) > last_step
        return Halt() if self.has_stopped_it else Proceed(order)

    def _decide(self, step: int) -> tuple[RecordStep | None, float]:
        """What to record, and the last step to take."""
        order = RecordStep(follows_a_save=step == 1) if step <= self._steps else None
        return order, math.inf if self._goes_on else self._steps

    def _end(self) -> None:
        """Called at the run's end, while its files are still there."""


@dataclass
class Save:
    """A checkpoint that was written in the middle of training."""

    step: int
    """The first one after it."""
    stamps: checkpoint_files.Stamps
    with_weights: list[Path]
    has_optimizer: bool
    copy: checkpoint_files.FileSnapshot
    epochs: int = 0
    is_in_place: bool = False
    """Whether it was written under its own name, so that a kill would leave a part of it."""


class UntilSaved(RunController):
    """Follows the first run, and keeps its first save and one of a later epoch.

    It prefers those with the optimizer's state. Without a later epoch, it keeps the second save.
    """

    def __init__(self, size: int, steps: int, most_steps: float, folder: Path) -> None:
        super().__init__(size, steps)
        self._most_steps, self._folder = most_steps, folder
        self.saves: list[Save] = []
        self.save: Save | None = None
        """The newest, while its steps are being recorded or a better one may follow."""
        self.saves_at_its_end = False
        self._old: checkpoint_files.Stamps = {}
        self._starts: list[int] = []
        """The steps at which the state has been recorded, as a save may have begun."""
        self._first_steps: dict[int, int] = {}
        """The first step that each optimizer took."""

    def _decide(self, step: int) -> tuple[RecordStep | None, float]:
        pauses = self.pauses[-1].values()
        asked = {pause.saving for pause in pauses} - {Saving.NOTHING}
        self._first_steps.setdefault(max(pause.optimizer for pause in pauses), step)
        is_recorded = self.save and not self._records(self.save.step, step)
        if (
            self.save
            and is_recorded
            and (not self._wants_a_save() or step > 4 * self.save.step + 20)
        ):
            self._keep_the_save()
        if step == 1 or not (self._wants_a_save() or self.save):
            self._old = checkpoint_files.stamps(self.protection)
        elif self._wants_a_save():
            self._look_for_a_save(step, [*self._starts, step])
            is_likely = Saving.OPTIMIZER in asked or (
                asked and len(self._starts) < _MOST_FALSE_STARTS
            )
            if (self.save and self.save.step == step) or (is_likely and self._wants_a_save()):
                self._starts.append(step)
        limit = math.inf if self.save or self.saves else self._most_steps + self._steps
        records = any(self._records(start, step) for start in self._starts)
        return RecordStep(step in self._starts) if records else None, limit

    def _records(self, start: int, step: int) -> bool:
        """Whether a step is among those that are compared after a save."""
        since = self.pauses[start - 1 : step - 1][:_MOST_STEPS]
        waited_for = {each for each, first in self._first_steps.items() if first < start}
        waited_for -= {pause.optimizer for pauses in since for pause in pauses.values()}
        return step < start + (_MOST_STEPS if waited_for else 0) or step < start + self._steps

    def steps_after(self, save: Save) -> int:
        return next(n for n in count(1) if not self._records(save.step, save.step + n))

    def _keep_the_save(self) -> None:
        assert self.save
        self.saves, self.save, self._starts = [*self.saves[:1], self.save], None, []
        self._old = checkpoint_files.stamps(self.protection)

    def _wants_a_save(self) -> bool:
        pauses = self.pauses[-1].values()
        if self.save:
            return (
                any(pause.has_optimizer_state for pause in pauses) and not self.save.has_optimizer
            )
        is_in_one_epoch = len({save.epochs for save in self.saves}) == 1
        is_later = is_in_one_epoch and max(pause.epochs for pause in pauses) > self.saves[0].epochs
        return len(self.saves) < 2 or is_later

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
            at = self.pauses[step - 1].values()
            self.save = Save(
                step, new, with_weights, has_optimizer, copy, max(p.epochs for p in at)
            )
            self.save.is_in_place = not any(pause.has_renamed for pause in at)

    def _new_saves(self, stamps: checkpoint_files.Stamps) -> checkpoint_files.Stamps:
        changed = dict(stamps.items() - self._old.items())
        return {
            p: s
            for p, s in changed.items()
            if checkpoint_files.is_whole_save(self.protection.outside(p))
        }

    def _end(self) -> None:
        if self.pauses and not (self.save or self.saves):
            self.saves_at_its_end = bool(self._new_saves(checkpoint_files.stamps(self.protection)))
            if self._starts:
                self._look_for_a_save(0, self._starts)
        if self.save:
            self._keep_the_save()


def _of(stamps: checkpoint_files.Stamps, saved: checkpoint_files.Stamps) -> checkpoint_files.Stamps:
    """Keeps the files that lie beside a save, which may still be growing."""
    folders = {path.parent for path in saved}
    return {path: stamp for path, stamp in stamps.items() if path.parent in folders}


class UntilCut(RunController):
    """Lets a run go on until it is killed in its next save."""

    def __init__(self, size: int, save: Save, folder: Path) -> None:
        super().__init__(size, 0, save)
        self._folder = folder

    def _decide(self, step: int) -> tuple[RecordStep | None, float]:
        return None, math.inf

    def _end(self) -> None:
        self.stamps = checkpoint_files.stamps(self.protection)
        self.copy = checkpoint_files.FileSnapshot.of(self.protection, self._folder / "cut")
