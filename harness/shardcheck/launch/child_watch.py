"""The controller's watch over the processes that a pool's tests start."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from shardcheck.protocol.channel import STACK_SIGNAL, decode
from shardcheck.protocol.children import LOG, Started, stacks_file
from shardcheck.protocol.messages import Message
from shardcheck.verdict.children import Children

_STALL = 0.4
_STALL_WITH_A_LAUNCHER = 5.0
"""One that has lost a rank ends the others, and the test may be expecting its error."""


class ChildWatch:
    """Reads their log, and sees them end."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder, (folder / LOG).open("a+b")
        self._log.seek(0)
        self._partial = b""
        self._living: dict[int, psutil.Process] = {}
        self.children = Children()
        self.listen: Callable[[int, Message], object] = lambda rank, message: None
        self.begin_phase()

    def begin_phase(self) -> None:
        self.read()
        self.children.begin_phase()
        self.is_stuck = False
        self._stall: tuple[object, float] = None, 0.0

    def read(self) -> None:
        ended = [pid for pid, process in self._living.items() if not _is_alive(process)]
        *lines, self._partial = (self._partial + self._log.read()).split(b"\n")
        for writer, _, line in (line.decode().partition(" ") for line in lines):
            if line.startswith("["):
                self.children.take_event(int(writer), line)
                continue
            self.children.take(pid := int(writer), message := decode(line))
            self.listen(self.children.processes[pid].rank or 0, message)
            if isinstance(message, Started):
                try:
                    self._living[pid] = psutil.Process(pid)
                except psutil.NoSuchProcess:
                    ended.append(pid)
        for pid in dict.fromkeys(ended):
            self._living.pop(pid, None)
            self._read_stack(pid)
            self.children.ended(pid)
            (self._folder / stacks_file(pid)).unlink(missing_ok=True)

    def look(self) -> bool:
        """Whether it is certain that the phase cannot end well."""
        self.read()
        (stall, may_be_ended), now = self.children.stall(), time.monotonic()
        if stall != self._stall[0]:
            self._stall = stall, now
        lasts = _STALL_WITH_A_LAUNCHER if may_be_ended else _STALL
        self.is_stuck = bool(stall) and now - self._stall[1] > lasts
        return self.is_stuck

    def take_stacks(self) -> None:
        """Just before they are killed."""
        self.read()
        for process in self._living.values():
            with suppress(psutil.Error):
                process.send_signal(STACK_SIGNAL)
        time.sleep(0.3 if self._living else 0)
        for pid in self._living:
            self._read_stack(pid)

    def _read_stack(self, pid: int) -> None:
        with suppress(FileNotFoundError):
            dump = (self._folder / stacks_file(pid)).read_text(errors="replace")
            self.children.processes[pid].stack = dump

    def close(self) -> None:
        self._log.close()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
