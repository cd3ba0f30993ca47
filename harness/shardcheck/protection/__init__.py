"""Keeps a script from changing any file: a private view of them all, or else a guard on writes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardcheck.protection import guard, view


class CannotProtect(Exception):
    """This system has neither way."""


@dataclass
class Protection:
    """That of one run. Its processes `enter` it, and their descendants stay inside."""

    address: str = ""
    refused: list[str] = field(default_factory=list)
    """The existing files that the guard has kept from changing."""


@contextmanager
def protected(shared: list[str], allows_writes: bool) -> Iterator[Protection]:
    """The `shared` folders are ours, and stay writable."""
    if sys.platform == "linux":
        with view.private_view(shared) as holder:
            if holder:
                yield Protection(f"view {holder}")
                return
    if allows_writes:
        yield Protection()
    elif guard.is_available():
        with guard.Guard(shared) as running:
            yield Protection(f"guard {running.address}", running.refused)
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
