"""Keeps a script from harming anything: a file, a database or a tracker.

Changes to files go to a private view, where the system has one. A guard sees the system calls of
every process: it refuses a change that the view does not take, and any connection that is not known
to be harmless. Hooks in Python tell it which connections are downloads, and switch trackers off.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardcheck.compat import python
from shardcheck.protection import endpoints, guard, interception, refusals, scratch, view
from shardcheck.protection.files import FileRules
from shardcheck.protection.ledger import Ledger
from shardcheck.protection.refusals import Refusal, Refused
from shardcheck.protection.settings import VARIABLE, Settings
from shardcheck.protection.syscalls import Effect

_FULL = 2**20
"""A disk with fewer free bytes counts as full."""


class CannotProtect(Exception):
    """This system gives neither a view nor a guard."""


class Protection:
    """The protection of one run. Its ranks `enter` it, and so their descendants are in it too."""

    def __init__(self, settings: Settings, files: FileRules, places: list[Path]) -> None:
        """What the run writes takes room in the `places`."""
        self.settings, self._files, self._places = settings, files, places
        self.outside, self.written = files.outside, files.written
        self._ran_out = False

    def refused(self) -> list[Refusal]:
        return refusals.read(Path(self.settings.refusals))

    def ran_out_of_room(self) -> bool:
        """Ask often, since a script that fails may remove what it wrote."""
        for status in map(os.statvfs, self._places):
            has_no_inode = bool(status.f_files and not status.f_favail)
            self._ran_out |= status.f_bavail * status.f_frsize < _FULL or has_no_inode
        return self._ran_out

    def remove(self, path: Path) -> None:
        """Removes a path and all that is below it, from the private view only."""
        inside = self.outside(path)
        if self._files.is_private(path):
            is_folder = inside.is_dir() and not inside.is_symlink()
            for name in os.listdir(inside) if is_folder else ():
                self.remove(path / name)
            with self.changing(path), suppress(OSError):
                inside.rmdir() if is_folder else inside.unlink()

    @contextmanager
    def changing(self, path: Path) -> Iterator[bool]:
        """Whether we may make or replace it for the script. It then counts as the script's."""
        with self._files.acting():
            may = False
            with suppress(Refused, OSError):
                exists = os.path.lexists(self.outside(path))
                self._files.check(path, Effect.REMOVE if exists else Effect.CREATE)
                may = True
            yield may


@contextmanager
def protected(
    shared: list[Path], allows_writes: bool, lists_writes: bool = False
) -> Iterator[Protection]:
    """The `shared` folders are ours, and stay writable."""
    method = interception.available_method()
    with ExitStack() as stack:
        folder = stack.enter_context(scratch.folder()).resolve()
        (log := folder / "shared" / "refusals").parent.mkdir()
        log.touch()
        ours, private = [str(path.resolve()) for path in (*shared, log.parent)], None
        why_no_view = "it is not Linux"
        if sys.platform == "linux":
            sockets = endpoints.socket_files(only_services=not (method or allows_writes))
            try:
                private = stack.enter_context(
                    view.private_view(folder, ours + sockets, bool(method))
                )
            except OSError as error:
                why_no_view = error.strerror or str(error)
        if not (private or method) and (lists_writes or not allows_writes):
            raise CannotProtect(_why_not(why_no_view, lists_writes))
        if not (method or allows_writes):
            scratch.warn(
                "this system does not show us the script's system calls, so only Python's "
                "connections are checked. A client in C or Rust, or another program, is not."
            )
        files = FileRules(Ledger(folder / scratch.LEDGER), private, ours, allows_writes)
        settings = Settings(str(log), allows_writes, private.address if private else None, None)
        if method and (private or lists_writes or not allows_writes):
            settings.guard = (
                method.name,
                stack.enter_context(guard.Guard(method, files, log)).address,
            )
        yield Protection(settings, files, [folder, *([private.scratch] if private else [])])


def _why_not(why_no_view: str, lists_writes: bool) -> str:
    lack = f"this system has no seccomp, and gives no private view of the files ({why_no_view})"
    if lists_writes:
        return f"{lack}, so nothing shows what the script saves"
    advice = "Run it on a copy, with --allow-writes."
    return f"{lack}, so the script could change your files. {advice}"


def enter(encoded: str, environment: dict[str, str]) -> None:
    """Right after a fork, while the process has one thread. It is about to get that environment."""
    settings = Settings.decode(encoded)
    settings.rank, settings.store_port = int(environment["RANK"]), int(environment["MASTER_PORT"])
    settings.pid, settings.parent = os.getpid(), os.getppid()
    environment[VARIABLE] = settings.encode()
    environment["PYTHONPATH"] = python.path_with_our_site(environment)
    if settings.view:
        view.enter(*settings.view)
    if settings.guard:
        guard.enter(settings)
