"""Notices on a rank that the script is saving, waits for a save to end, or dies inside it."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.resume import Saving
from shardcheck.world.journal import journal
from shardcheck.world.threads import busy_identities

_MOST_SECONDS = 30.0
_IDLE = (f"{os.sep}threading.py", f"{os.sep}selectors.py")


class SaveDetector:
    """Every way to save starts by asking for the state, whatever then writes it."""

    def __init__(self, on_save: Callable[[], object]) -> None:
        self._on_save, self._asked_for, self._always_busy = on_save, set[Saving](), set[int]()
        self._cuts_at, self._cuts_weights = 0, False
        self._has_renamed = False
        sys.addaudithook(self._audit)
        for owner, name, what in (
            (nn.Module, "state_dict", Saving.WEIGHTS),
            (torch.optim.Optimizer, "state_dict", Saving.OPTIMIZER),
            (torch, "save", Saving.WEIGHTS),
        ):
            patches.wrap(Reason.SAVES, owner, name, partial(self._note, what, owner is nn.Module))

    def _audit(self, event: str, arguments: object) -> None:
        self._has_renamed |= event == "os.rename" and bool(self._asked_for)

    def has_renamed(self) -> bool:
        """Since the last call, after asking for the state."""
        renamed, self._has_renamed = self._has_renamed, False
        return renamed

    def cut(self, size: int, cuts_weights: bool) -> None:
        """Have the next save kill the rank, once a file has so many bytes."""
        self._cuts_at, self._cuts_weights = size, cuts_weights

    def _note(
        self, what: Saving, may_be_a_copy: bool, original: Any, /, *args: Any, **options: Any
    ) -> Any:
        if what not in self._asked_for:
            self._asked_for.add(what)
            self._on_save()
        if self._cuts_at and (self._cuts_weights or not may_be_a_copy):
            _die_at(self._cuts_at)
            self._cuts_at = 0
        return original(*args, **options)

    def finish(self) -> Saving:
        """What has been asked for since the last call. Threads that save get time to end."""
        asked, self._asked_for = self._asked_for, set()
        deadline = time.monotonic() + _MOST_SECONDS
        while asked and _working() - self._always_busy and time.monotonic() < deadline:
            time.sleep(0.02)
        self._always_busy = busy_identities({threading.get_ident()}) & (
            self._always_busy | _working()
        )
        return max(asked, key=list(Saving).index, default=Saving.NOTHING)


def _working() -> set[int]:
    frames = sys._current_frames()
    busy = busy_identities({threading.get_ident()}) & frames.keys()
    return {each for each in busy if not _is_idle(frames[each])}


def _is_idle(frame: Any) -> bool:
    """Whether a thread is idle. One that waits for a future or a pipe, as a save's does, is not."""
    caller = frame.f_back.f_code.co_filename if frame.f_back else ""
    return frame.f_code.co_filename.endswith(_IDLE) and not any(
        name in caller for name in ("futures", "connection.py")
    )


def _die_at(size: int) -> None:
    """The system does that, in whichever library, thread or child the file is written."""
    journal.descriptor = None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.Error):
            process.rlimit(resource.RLIMIT_CORE, (0, 0))
            process.rlimit(resource.RLIMIT_FSIZE, (size, size))
