"""The rank's end of the journal: each call with its line, and each wait."""

import itertools
import math
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

from shardcheck.compat import fsdp, python, tensors
from shardcheck.protocol.journal import (
    Call,
    Event,
    GaveUp,
    Issued,
    Resumed,
    Stalled,
    Threads,
    Waiting,
    encode,
)
from shardcheck.protocol.wording import name_ranks
from shardcheck.world.threads import busy_identities, owners, unlisted

SILENT_THREADS = 5.0
"""The `patience` for others' code. Its loggers and progress bars would hide a deadlock for ever."""
_RECOUNT_EVERY = 0.12
_STILL = 0.7
"""Seconds after which a host that has not moved is taken to be in a read."""
_SIMULATED = [spec.origin for spec in [find_spec("shardcheck_sim")] if spec and spec.origin]
_NOT_THE_CALLER = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    *(f"{Path(each).parent}{os.sep}" for each in _SIMULATED),
    os.path.join(sysconfig.get_path("stdlib"), "contextlib"),
    "<",
)
_KERNELS_OWN = str(Path(__file__).parent), str(Path(torch.__file__).with_name("_dynamo"))
_TORCHS_TESTS = f"{Path(torch.__file__).with_name('testing')}{os.sep}"


@dataclass
class _Wait:
    """A wait that has not ended yet."""

    began: float
    idle: set[int]
    """The threads that do not count."""
    threads: int
    """The count that was last written."""


class Journal:
    """Appends events to a file that the fork server reads, so that a crash or hang loses none."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._prefix, self._pid = b"", 0
        self._numbers = itertools.count()
        self._waits: dict[int, _Wait] = {}
        self._events = 0
        self._stall, self._position, self._moved = Stalled([]), (0, 0, 0), 0.0
        self.holding_up: Callable[[FrameType], list[int]] | None = None
        """Returns the device's calls for which the main thread waits, if that is in a read."""
        self.patience = math.inf
        """Seconds into a wait after which threads that never communicated no longer count."""

    def open(self, descriptor: int, prefix: str = "") -> None:
        """Starts to write to a descriptor.

        Each line starts with the `prefix`, where several processes share the file.
        """
        self.descriptor, self._prefix = descriptor, prefix.encode()
        if self._pid != os.getpid():
            self._pid = os.getpid()
            os.register_at_fork(after_in_child=lambda: setattr(self, "descriptor", None))
            unlisted.add(python.start_unlisted_thread(self._recount_threads))

    def write(self, event: Event) -> None:
        if self.descriptor is not None:
            self._events += not isinstance(event, Stalled | Threads)
            os.write(self.descriptor, self._prefix + encode(event))

    def issue(self, call: Call) -> int:
        """Returns the number by which later events name the call."""
        call.where, call.unit = _origin()
        call.owner, call.left_by = owners.note_call()
        if (error := sys.exc_info()[1]) and not isinstance(error, StopIteration | GeneratorExit):
            call.handling = traceback.format_exception_only(error)[0].partition("\n")[0][:200]
        self.write(Issued(number := next(self._numbers), call))
        return number

    @contextmanager
    def waiting(self, number: int, timeout: float = math.inf) -> Iterator[None]:
        idle = {threading.get_ident()}
        if tensors.in_backward():  # We may be autograd's thread, for which the main one waits.
            idle.add(threading.main_thread().ident or 0)
        threads = len(busy_identities(idle)) if threading.active_count() > 1 else 0
        self.write(Waiting(number, threads, timeout))
        self._waits[number] = _Wait(time.monotonic(), idle, threads)
        try:
            yield
        except BaseException:
            self.write(GaveUp(number))
            raise
        else:
            self.write(Resumed(number))
        finally:
            self._waits.pop(number, None)

    def _recount_threads(self) -> NoReturn:
        """An executor's worker or a callback may wake up after a wait has begun, or end."""
        while True:
            time.sleep(_RECOUNT_EVERY)
            if self.holding_up:
                self._look_at_the_host(self.holding_up)
            for number, wait in self._waits.copy().items():
                is_long = time.monotonic() - wait.began > self.patience
                now = len(busy_identities(wait.idle | owners.silent() if is_long else wait.idle))
                if now != wait.threads:
                    wait.threads = now
                    self.write(Threads(number, now))

    def _look_at_the_host(self, holding_up: Callable[[FrameType], list[int]]) -> None:
        """No hook tells of a read, so a main thread that stands still may be in one."""
        main = threading.main_thread().ident or 0
        if not (frame := sys._current_frames().get(main)):
            return
        position, now = (id(frame), frame.f_lasti, self._events), time.monotonic()
        if position != self._position:
            self._position, self._moved = position, now
        stall = Stalled([])
        if now - self._moved > _STILL and (behind := holding_up(frame)):
            idle = {main, *(owners.silent() if now - self._moved > self.patience else ())}
            stall = Stalled(behind, len(busy_identities(idle)), now - self._moved > SILENT_THREADS)
        if stall != self._stall:
            self._stall = stall
            self.write(stall)

    @contextmanager
    def blocking(self, op: str, group: str, members: list[int]) -> Iterator[None]:
        """Record a meeting of ranks that does not go through a `c10d` op."""
        call = Call(op, group, members, options=name_ranks(members), contract=f"{op} {members}")
        with self.waiting(self.issue(call)):
            yield


journal = Journal()


def caller() -> str:
    """The line of the user's code from which this call comes."""
    return _origin()[0].removeprefix(os.getcwd() + os.sep)


def has_python_caller() -> bool:
    """False where C++ calls from a thread of autograd's, as DDP's reducer does."""
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return not all(path.startswith(_KERNELS_OWN) for path in paths)


def _origin() -> tuple[str, str]:
    """The caller's line, and the unit that it serves."""
    frame, unit = _caller(sys._getframe())
    if frame is None:  # Autograd's own threads have no caller, so take the line of `backward()`.
        frame, outer = _caller(sys._current_frames().get(threading.main_thread().ident or 0))
        unit = unit or outer
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "", unit


def is_a_caller(path: str) -> bool:
    return not path.startswith(_NOT_THE_CALLER) or path.startswith(_TORCHS_TESTS)


def _caller(frame: FrameType | None) -> tuple[FrameType | None, str]:
    unit = ""
    while frame and not is_a_caller((code := frame.f_code).co_filename):
        if not unit and code.co_name in fsdp.UNIT_METHODS:
            unit = fsdp.unit_of_frame(frame)
        frame = frame.f_back
    return frame, unit
