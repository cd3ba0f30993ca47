"""Notices what a script does between steps: evaluations, saves, loads and the ends of epochs."""

import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.whole_job import Event
from shardcheck.scripts.loaders import END, Batch, LoaderPass, LoaderTap
from shardcheck.world.journal import is_a_caller

_CALLS = (
    (torch, "save", Event.SAVE),
    (nn.Module, "state_dict", Event.SAVE),
    (Optimizer, "state_dict", Event.SAVE),
    (nn.Module, "load_state_dict", Event.LOAD),
)
_TO_A_FILE = "a file"
"""The place of what surely saves. An average of the weights may ask for their state too."""
_ROUTINE = 3
"""What comes in so many steps in a row is a part of the step, as a teacher's forward is."""


def call_site() -> int:
    """Stands for the user's lines through which this call comes."""
    frames = traceback.walk_stack(sys._getframe(1))
    return hash(
        tuple(frame.f_lineno for frame, _ in frames if is_a_caller(frame.f_code.co_filename))
    )


class Events:
    """Notices evaluations, saves, loads and the ends of epochs.

    `on_event` is told of each, and of how often its line has caused one.
    """

    def __init__(
        self, loaders: LoaderTap, step: Callable[[], int], on_event: Callable[[Event, int], object]
    ) -> None:
        self._step, self._on_event, self._is_inside = step, on_event, False
        self._steps = defaultdict[tuple[Event, object], list[int]](list)
        self._routine: set[tuple[Event, object]] = set()
        self._first_steps = WeakKeyDictionary[LoaderPass, int]()
        for owner, name, event in _CALLS:
            place = _TO_A_FILE if owner is not nn.Module else ""
            patches.wrap(Reason.SAVES, owner, name, partial(self._around, event, place))
        loaders.subscribers.append(self._take)

    def note(self, event: Event, place: object) -> None:
        steps, now = self._steps[event, place], self._step()
        if (event, place) in self._routine or steps[-1:] == [now]:
            return
        steps.append(now)
        is_routine = steps[-_ROUTINE:] == list(range(now - _ROUTINE + 1, now + 1))
        if is_routine and event in (Event.EVALUATION, Event.SAVE) and place != _TO_A_FILE:
            self._routine.add((event, place))
        self._on_event(event, len(steps))

    def counts(self) -> dict[str, int]:
        """Several calls after one step count once. A save or a load before the first does not."""
        seen = {
            (event, step)
            for (event, place), steps in self._steps.items()
            for step in steps
            if (event, place) not in self._routine and (step or event is Event.EVALUATION)
        }
        return dict(Counter(str(event) for event, _ in seen))

    def _around(
        self, event: Event, place: str, original: Any, /, *args: Any, **options: Any
    ) -> Any:
        if self._is_inside or torch.compiler.is_compiling():
            return original(*args, **options)
        self.note(event, place or call_site())
        self._is_inside = True
        try:
            return original(*args, **options)
        finally:
            self._is_inside = False

    def _take(self, batch: Batch) -> None:
        """Notes an epoch's last batch, and its end.

        Only a loader on which the model trains has epochs.
        """
        source = batch.source
        if self._first_steps.setdefault(source, self._step()) == self._step():
            return
        if source.batches == source.length and batch.value is not END:
            self.note(Event.LAST_BATCH, None)
        if batch.value is END:
            self.note(Event.EPOCH_END, None)
