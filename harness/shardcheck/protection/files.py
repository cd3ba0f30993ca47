"""A script may change any file in the private view, and any real one that it has made."""

import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardcheck.protection.ledger import Ledger
from shardcheck.protection.refusals import Harm, Refused
from shardcheck.protection.syscalls import Effect
from shardcheck.protection.view import View

_NO_REPLACING, _EXCHANGING = 1, 2
_AFTER_LOCKING = (Effect.REMOVE, Effect.SET_ATTRIBUTES)
_CACHES = ("/__pycache__/", "/.nv/ComputeCache/", "/dev/char/")
"""Python and CUDA do without writing to these."""
_OPENMP = "/dev/shm/__KMP_REGISTERED_LIB_"
"""LLVM's OpenMP keeps one for each process, from before the guard starts."""


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class FileRules:
    """Decides which changes to files a checked script may make.

    Each check returns if the change may go on. It raises `Refused`, or the call's own error.
    """

    def __init__(
        self, ledger: Ledger, view: View | None, shared: list[str], allows_writes: bool
    ) -> None:
        self.allows_writes, self.root = allows_writes, view.root if view else Path("/")
        self._ledger, self._view, self._changed = ledger, view, set[Path]()
        self._shared = (*(f"{folder}/" for folder in shared), _OPENMP)
        self._lock, self._thread = threading.RLock(), 0

    def outside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def is_private(self, path: Path) -> bool:
        return bool(self._view and self._view.is_private(path))

    @contextmanager
    def deciding(self, thread: int) -> Iterator[None]:
        """Surrounds the checks of one system call."""
        with self._lock:
            self._thread = thread
            self._ledger.has_returned(thread)
            yield

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Surrounds changes that we check and then make ourselves, on the script's behalf."""
        with self.deciding(thread := threading.get_native_id()):
            try:
                yield
            finally:
                self._ledger.has_returned(thread)

    def refresh(self, has_ended: bool = False) -> None:
        with self._lock:
            self._ledger.refresh(has_ended)

    def written(self) -> list[Path]:
        with self._lock:
            private = self._view.written() if self._view else []
            return [*private, *self._ledger.paths(), *self._changed]

    def check_open(self, path: Path, flags: int) -> None:
        inside = self.outside(path)
        if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.lexists(inside)):
            return self.check(path, Effect.CREATE)
        if flags & os.O_TMPFILE == os.O_TMPFILE:  # The path is its folder, and it has no name.
            return self.check(path, Effect.ENTER)
        if not flags & (os.O_ACCMODE | os.O_TRUNC):
            return None
        if flags & os.O_RDWR and _is_a_lock(inside) and not self._is_ours(path):
            return None
        return self.check(path, Effect.OVERWRITE if flags & os.O_TRUNC else Effect.WRITE)

    def check_rmdir(self, path: Path) -> None:
        if _has_entries(self.outside(path)):  # A mount of the view's would give another error.
            raise _error(errno.ENOTEMPTY)
        self.check(path, Effect.REMOVE)

    def check(self, path: Path, effect: Effect) -> None:
        if f"{path}/".startswith(self._shared):
            return
        writes = effect in (Effect.WRITE, Effect.OVERWRITE)
        if self._view and not (writes and path.is_fifo()):  # In a view it would have no reader.
            self._view.prepare(path, effect)
            if self._view.is_private(path):
                return
        if effect is Effect.ENTER:
            return
        if any(cache in f"{path}/" for cache in _CACHES):
            raise _error(
                errno.EEXIST if effect is Effect.CREATE and path.exists() else errno.EACCES
            )
        if effect is Effect.CREATE:
            if os.path.lexists(path):
                raise _error(errno.EEXIST)
            return self._ledger.will_change(path, self._thread)
        mode = path.lstat().st_mode
        if writes and not (stat.S_ISREG(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode)):
            return
        if self._ledger.owns(path):
            return self._ledger.will_change(path, self._thread)
        self._check_anothers(path, effect)

    def _check_anothers(self, path: Path, effect: Effect) -> None:
        """A change that would fail anyway gets its usual error, which the script may expect."""
        if self.allows_writes:
            return self._changed.add(path)
        if effect in (Effect.REMOVE, Effect.RENAME):
            is_permitted = os.access(path.parent, os.W_OK)
        else:
            is_owner = effect is Effect.SET_ATTRIBUTES and path.lstat().st_uid == os.geteuid()
            is_permitted = is_owner or os.access(path, os.W_OK)
        if not is_permitted or (_is_a_lock(path) and effect in _AFTER_LOCKING):
            raise _error(errno.EACCES)
        raise Refused(Harm.FILE, str(path))

    def _is_ours(self, path: Path) -> bool:
        return self.is_private(path) or self._ledger.owns(path)

    def check_link(self, source: Path | None, target: Path) -> bool:
        """Returns whether we have made a copy instead, as the view's mounts were in the way."""
        if source:  # It could be changed through its new name. One with no name is the script's.
            self.check(source, Effect.LINK)
        self._check_target(source, target, Effect.CREATE)
        if source and self._view and self._view.separates(source, target):
            self._view.link(source, target)
            return True
        if source and self._ledger.owns(source):
            self._ledger.will_name(source, target, self._thread)
        return False

    def check_rename(self, source: Path, target: Path, flags: int) -> bool:
        """Returns whether we have carried it out, as the view's mounts were in the way."""
        for looked_up in (f"{source.parent}/.", f"{target.parent}/.", source):
            os.lstat(f"{self.root}/{looked_up}")  # It raises what the call would.
        exists = os.path.lexists(self.outside(target))
        if exists and flags & _NO_REPLACING:
            raise _error(errno.EEXIST)
        if source == target:
            return False
        moves = [(source, target), (target, source)][: 2 if flags & _EXCHANGING else 1]
        entries = {old: self._real_entries(old) for old, _ in moves}
        for old, _ in moves:
            for path in (old, *entries[old]):
                self.check(path, Effect.RENAME)
        if not flags & _EXCHANGING:
            self._check_target(source, target, Effect.REMOVE if exists else Effect.CREATE)
        if self._view and not flags & _EXCHANGING and self._view.separates(source, target):
            self._view.rename(source, target)
            is_new = not (self._view.is_private(target) or source in self._changed)
            for path in [target, *_tree(target)] if is_new else ():
                self._ledger.will_change(path, self._thread)
            return True
        for old, new in moves:
            for path in filter(self._ledger.owns, (old, *entries[old])):
                self._ledger.will_name(path, new / path.relative_to(old), self._thread)
        return False

    def _check_target(self, source: Path | None, target: Path, effect: Effect) -> None:
        if source in self._changed:  # Another's file does not become ours by getting a new name.
            self._changed.add(target)
        else:
            self.check(target, effect)

    def _real_entries(self, folder: Path) -> list[Path]:
        """Returns what lies in a folder. That moves with it, and may be another process's."""
        return _tree(folder) if not self.is_private(folder) and self._ledger.owns(folder) else []


def _is_a_lock(path: Path) -> bool:
    """Caches take one even to read. filelock opens it to write, and writes nothing."""
    return path.suffix == ".lock" and path.is_file() and not path.stat().st_size


def _has_entries(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir() and bool(os.listdir(path))


def _tree(top: Path) -> list[Path]:
    walk = () if top.is_symlink() else os.walk(top)
    return [Path(folder, name) for folder, folders, files in walk for name in (*folders, *files)]
