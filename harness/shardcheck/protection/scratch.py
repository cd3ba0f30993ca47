"""Our temporary folders. Each is locked while its run lives, so a later run can clear it up."""

import fcntl
import os
import platform
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from shardcheck.protection import ledger

LEDGER = "ledger"
_PREFIX = "shardcheck-"


@contextmanager
def folder() -> Iterator[Path]:
    _clear_up_after_killed_runs()
    path = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with open(path / "unlocked", "wb") as lock:
            with suppress(OSError):  # Where there are no locks, nobody may take it for abandoned.
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, _lock_in(path))
            with suppress(OSError):  # A view can use only what has our own group.
                os.chown(path, -1, os.getegid())
                path.chmod(stat.S_IRWXU)
            try:
                yield path
            finally:
                _clear_up(path)
    finally:
        with suppress(OSError):  # If there was no room even for the lock.
            path.rmdir()


def _lock_in(path: Path) -> Path:
    """Another machine may share the folder, and not see our locks."""
    return path / f"in-use-on-{platform.node()}"


@cache
def _clear_up_after_killed_runs() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                with _lock_in(path).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _clear_up(path)


def _clear_up(path: Path) -> None:
    if kept := ledger.clear_up(path / LEDGER):
        more = f" and {len(kept) - 1} more paths" if kept[1:] else ""
        warn(f"the script made {kept[0]}{more}, which stays: another process wrote there")
    for parent, folders, _ in os.walk(path):  # An overlay leaves some that nobody may enter.
        for inner in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)


@cache
def warn(text: str) -> None:
    """Gives a warning only once, though a command makes several runs."""
    print(f"shardcheck: warning: {text}", file=sys.stderr, flush=True)
