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
from shardcheck.world.journal import journal
from shardcheck.world.threads import busy_identities

_MOST_SECONDS = 30.0
_IDLE = (f"{os.sep}threading.py", f"{os.sep}selectors.py")


class SaveDetector:
    """Every way to save starts by asking for the state, whatever then writes it."""

    def __init__(self) -> None:
        self._asked_for: set[str] = set()
        self._always_busy: set[int] = set()
        self.cuts_at = 0
        """If not 0, the next save kills the rank, once a file has so many bytes."""
        self.cuts_on = {"optimizer", "weights' file"}
        for owner, name, what in (
            (nn.Module, "state_dict", "weights"),
            (torch.optim.Optimizer, "state_dict", "optimizer"),
            (torch, "save", "weights' file"),
        ):
            patches.wrap(Reason.SAVES, owner, name, partial(self._note, what))

    def _note(self, what: str, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self._asked_for.add(what)
        if self.cuts_at and what in self.cuts_on:
            _die_at(self.cuts_at)
            self.cuts_at = 0
        return original(*args, **options)

    def finish(self) -> str:
        """What has been asked for since the last call. Threads that save get time to end."""
        asked, self._asked_for = self._asked_for, set()
        deadline = time.monotonic() + _MOST_SECONDS
        while asked and _working() - self._always_busy and time.monotonic() < deadline:
            time.sleep(0.02)
        self._always_busy = busy_identities({threading.get_ident()}) & (
            self._always_busy | _working()
        )
        return "optimizer" if "optimizer" in asked else "weights" if asked else ""


def _working() -> set[int]:
    frames = sys._current_frames()
    busy = busy_identities({threading.get_ident()}) & frames.keys()
    return {each for each in busy if not _is_idle(frames[each])}


def _is_idle(frame: Any) -> bool:
    """Not while it waits for a future or a pipe, as a save's thread does."""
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
