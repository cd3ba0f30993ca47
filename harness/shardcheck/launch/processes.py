"""The system's part in making sure that no descendant of a rank survives it."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, daemons included."""
    if _libc:
        _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if _libc:
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def kill_group(leader: int) -> None:
    """Kill a child that we made a group leader, with its group. It must not be reaped yet."""
    for kill in (os.killpg, os.kill):  # It may not have made its group yet.
        with suppress(ProcessLookupError, PermissionError):
            kill(leader, signal.SIGKILL)


def kill_adopted(spare: set[int]) -> None:
    """Kill and reap every child of this process but those in `spare`."""
    while adopted := {child.pid for child in psutil.Process().children()} - spare:
        for pid in adopted:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def send_signal(leader: int, number: int) -> None:
    """One that asks for an end goes to its group. A loader's workers would die of another."""
    with suppress(ProcessLookupError):
        (os.kill if number in (signal.SIGUSR1, signal.SIGUSR2) else os.killpg)(leader, number)


def open_for_writing(pid: int) -> dict[str, int]:
    """The sizes of those files, of the process and its descendants."""
    sizes = {}
    with suppress(psutil.Error, OSError):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            for file in process.open_files():
                if getattr(file, "mode", "w") != "r" and not file.path.startswith("/dev/"):
                    sizes[file.path] = os.path.getsize(file.path)
    return sizes


def is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"was killed by signal {-code}"
