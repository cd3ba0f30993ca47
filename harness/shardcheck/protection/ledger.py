"""The real files that a run has made, so that it removes those and no others.

Another process may save into a folder of ours, replace a file of ours, or write to it. So a file
is ours only while it has the same inode, and has not changed since the run last had it open. The
ledger is kept on disk, so that a later run can clear up after one that was killed.
"""

import json
import os
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

_Inode = tuple[int, int]
_CALL_TIME = 0.1
"""The seconds after which a call that was allowed has surely begun."""
_LAST_WRITES = 500_000_000
"""For how many nanoseconds a killed run may have gone on writing a file that was growing."""
_SHARED_MEMORY = "/dev/shm/"
"""The files in this folder can change while no process has them open."""


@dataclass
class _File:
    """One that the run has made."""

    inode: _Inode | None
    """The file's inode, or None until the file has been seen."""
    names: list[str]
    changed: int
    """When, in nanoseconds. While it is open, that is only as of the last look."""
    is_growing: bool = True
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """In the ledger's file, a later line with the same key replaces an earlier one."""

    def is_as_left(self, name: str, status: os.stat_result) -> bool:
        is_same = name in self.names and self.inode in (None, _inode_of(status))
        if stat.S_ISDIR(status.st_mode) or name.startswith(_SHARED_MEMORY):
            return is_same and bool(self.inode or status.st_mtime_ns < self.changed + _LAST_WRITES)
        allowed = _LAST_WRITES if self.is_growing else 0
        return is_same and abs(status.st_mtime_ns - self.changed) <= allowed


@dataclass
class _Use:
    """A thread may be changing a file."""

    file: _File
    thread: int
    since: float = field(default_factory=time.monotonic)
    is_over: bool = False
    """For that thread. A child may have inherited the descriptor."""


class Ledger:
    """The files that a run has made outside a view. Callers hold one lock around all calls."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[_Inode, _File] = {}
        self._uses: dict[str, _Use] = {}

    def owns(self, path: Path) -> bool:
        if use := self._uses.get(name := str(path)):
            self._look_at(use, is_open=None)
        if not (status := _status(name)) or not (file := self._files.get(_inode_of(status))):
            return False
        in_use = any(use.file is file and not use.is_over for use in self._uses.values())
        return name in file.names and (in_use or file.is_as_left(name, status))

    def will_change(self, path: Path, thread: int) -> None:
        """Notes a coming change to a file that the run has made, or that does not exist yet."""
        status, name = _status(str(path)), str(path)
        file = self._files.get(_inode_of(status)) if status else None
        self._use(name, file or _File(None, [name], time.time_ns()), thread)

    def will_name(self, path: Path, new: Path, thread: int) -> None:
        """Notes that a rename or a link, which may fail, is to give a file a new name.

        So the file is known by both names.
        """
        file = self._files[_inode_of(path.lstat())]
        file.names = [*{name for name in file.names if os.path.lexists(name)} | {str(new)}]
        self._uses.pop(str(path), None)
        self._use(str(new), file, thread)

    def _use(self, name: str, file: _File, thread: int) -> None:
        if (earlier := self._uses.get(name)) and earlier.file is not file:
            if earlier.file.inode:  # It is about to be replaced, and must then be forgotten.
                self._uses[earlier.file.key] = earlier
            else:
                self._write(replace(earlier.file, names=[]))
        file.is_growing, self._uses[name] = True, _Use(file, thread)
        self._write(file)

    def has_returned(self, thread: int) -> None:
        """The thread makes another call, so its last one is over."""
        uses = [use for use in self._uses.values() if use.thread == thread and not use.is_over]
        held = set(_open_files([thread])) if uses else set()
        for use in uses:
            self._look_at(use, is_open=None)
            if use.file.inode not in held:
                self._look_at(use, is_open=False)

    def refresh(self, has_ended: bool = False) -> None:
        """See which files the run still has open. Call it several times a second."""
        due = time.monotonic() - (0 if has_ended else _CALL_TIME)
        if not (uses := {name: use for name, use in self._uses.items() if use.since <= due}):
            return
        pids = [] if has_ended else [p.pid for p in psutil.Process().children(recursive=True)]
        held = set(_open_files(pids))
        for use in uses.values():
            self._look_at(use, is_open=None)
        closed = {name for name, use in uses.items() if use.file.inode not in held}
        mapped = _mapped_files(pids) if any(map(_may_be_mapped, closed)) else set()
        for name, use in uses.items():
            if name not in closed or mapped.intersection(use.file.names):
                self._look_at(use, is_open=True)
            else:
                if not use.is_over:
                    self._look_at(use, is_open=False)
                del self._uses[name]

    def _look_at(self, use: _Use, is_open: bool | None) -> None:
        """Updates what is known of a file.

        If `is_open` is None, it only learns the inode of a new one.
        """
        file, before = use.file, replace(use.file)
        found = (status for name in file.names if (status := _status(name)))
        status = next((each for each in found if file.inode in (None, _inode_of(each))), None)
        if status and not file.inode:
            file.inode = _inode_of(status)
            self._files[file.inode] = file
        if is_open is not None:
            use.is_over = not is_open
            if status:
                file.is_growing = is_open and status.st_mtime_ns != file.changed
                file.changed = status.st_mtime_ns
            else:  # Its inode may now go to another process's file.
                if file.inode and self._files.get(file.inode) is file:
                    del self._files[file.inode]
                file.names = []
        if file != before:
            self._write(file)

    def _write(self, file: _File) -> None:
        with self._path.open("a") as lines:
            lines.write(f"{json.dumps(vars(file))}\n")

    def paths(self) -> list[Path]:
        names = {*self._uses, *(name for file in self._files.values() for name in file.names)}
        return [path for path in map(Path, names) if self.owns(path)]


def clear_up(ledger: Path) -> list[str]:
    """Remove what it lists, and return the paths that stay since others have changed them."""
    entries = {}
    with suppress(OSError, ValueError), ledger.open() as lines:  # A kill may have cut the last.
        for fields in map(json.loads, lines):
            inode = fields["inode"] and tuple(fields["inode"])
            entries[fields["key"]] = _File(**fields | {"inode": inode})
    names = sorted(((name, key) for key, file in entries.items() for name in file.names))
    ours = [(n, s) for n, key in names if (s := _status(n)) and entries[key].is_as_left(n, s)]
    for name, status in ours:
        if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
            with suppress(OSError):
                os.chmod(name, status.st_mode | stat.S_IRWXU)
    for name, status in reversed(ours):
        with suppress(OSError):
            os.rmdir(name) if stat.S_ISDIR(status.st_mode) else os.unlink(name)
    return sorted({name for name, _ in names if os.path.lexists(name)})


def _status(name: str) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(name)
    return None


def _inode_of(status: os.stat_result) -> _Inode:
    return status.st_dev, status.st_ino


def _open_files(pids: Iterable[int]) -> Iterator[_Inode]:
    """Yields the files that these processes have open for writing, as /proc shows them."""
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        yield _inode_of(link.stat())


def _may_be_mapped(name: str) -> bool:
    return os.path.isfile(name) and not name.startswith(_SHARED_MEMORY)


def _mapped_files(pids: Iterable[int]) -> set[str]:
    """Returns the files that can be written through memory, after their descriptor was closed."""
    names = set[str]()
    for pid in pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
            root = os.readlink(f"/proc/{pid}/root").rstrip("/")
            paths = (line.split(None, 5)[-1].rstrip("\n") for line in maps if " rw-s " in line)
            names.update(path.removeprefix(root) for path in paths)
    return names
