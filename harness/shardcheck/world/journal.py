"""The rank's end of the journal: each call with its line, and each wait."""

import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from shardcheck.compat import fsdp
from shardcheck.protocol.journal import Call, Event, Issued, Resumed, Waiting, encode
from shardcheck.protocol.wording import name_ranks
from shardcheck.world.threads import busy_threads

_NOT_THE_CALLER = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
    os.path.join(sysconfig.get_path("stdlib"), "contextlib"),
    "<",
)


class Journal:
    """Appends events to a file that the fork server reads, so that a crash or hang loses none."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._numbers = itertools.count()

    def write(self, event: Event) -> None:
        if self.descriptor is not None:
            os.write(self.descriptor, encode(event))

    def issue(self, call: Call) -> int:
        """Returns the number by which later events name the call."""
        call.where, call.unit = _origin()
        if (error := sys.exc_info()[1]) and not isinstance(error, StopIteration | GeneratorExit):
            call.handling = traceback.format_exception_only(error)[0].partition("\n")[0][:200]
        self.write(Issued(number := next(self._numbers), call))
        return number

    @contextmanager
    def waiting(self, number: int) -> Iterator[None]:
        self.write(Waiting(number, len(busy_threads())))
        try:
            yield
        finally:
            self.write(Resumed(number))

    @contextmanager
    def blocking(self, op: str, group: str, members: list[int]) -> Iterator[None]:
        """Record a meeting of ranks that does not go through a `c10d` op."""
        call = Call(op, group, members, options=name_ranks(members), contract=f"{op} {members}")
        with self.waiting(self.issue(call)):
            yield


journal = Journal()


def _origin() -> tuple[str, str]:
    """The caller's line, and the unit that it serves."""
    frame, unit = _caller(sys._getframe())
    if frame is None:  # Autograd's own threads have no caller, so take the line of `backward()`.
        frame, outer = _caller(sys._current_frames().get(threading.main_thread().ident or 0))
        unit = unit or outer
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "", unit


def _caller(frame: FrameType | None) -> tuple[FrameType | None, str]:
    unit = ""
    while frame and (code := frame.f_code).co_filename.startswith(_NOT_THE_CALLER):
        if not unit and code.co_name in fsdp.UNIT_METHODS:
            unit = fsdp.unit_of_frame(frame)
        frame = frame.f_back
    return frame, unit
