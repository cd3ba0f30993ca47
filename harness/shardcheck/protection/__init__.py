"""Keeps a script from changing any file: a private view of them all, or else a guard on writes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from shardcheck.protection import guard, view


class CannotProtect(Exception):
    """This system has neither user namespaces nor seccomp."""


@dataclass
class Protection:
    """Protects the files from one run, whose processes `enter` it with their descendants."""

    address: str = ""
    refused: list[str] = field(default_factory=list)
    """The existing files that the guard has kept from changing."""
    root: Path = Path("/")
    """Under which others find the files as the run sees them."""
    written: Callable[[], list[str]] = list
    """The paths that the run has made or changed so far."""
    may_write: Callable[[Path], bool] = lambda path: True

    def outside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")


@contextmanager
def protected(
    shared: list[str], allows_writes: bool, lists_writes: bool = False
) -> Iterator[Protection]:
    """The `shared` folders are ours, and stay writable."""
    if sys.platform == "linux":
        with view.private_view(shared) as holder:
            if holder:
                root = Path(f"/proc/{holder.pid}/root")
                yield Protection(f"view {holder.pid}", [], root, partial(view.written, holder))
                return
    if allows_writes and not lists_writes:
        yield Protection()
    elif guard.is_available():
        with guard.Guard(shared, allows_writes) as running:
            hooks = running.written, running.may_write
            yield Protection(f"guard {running.address}", running.refused, Path("/"), *hooks)
    elif lists_writes:
        raise CannotProtect(
            "this system has neither user namespaces nor seccomp, so nothing shows what the "
            "script saves"
        )
    else:
        raise CannotProtect(
            "this system has neither user namespaces nor seccomp, so the script could change your "
            "files. Run it on a copy, with --allow-writes."
        )


def enter(address: str) -> None:
    """Right after a fork, while the process has one thread."""
    kind, _, where = address.partition(" ")
    if kind == "view":
        view.enter(int(where))
    elif kind == "guard":
        guard.enter(where)
