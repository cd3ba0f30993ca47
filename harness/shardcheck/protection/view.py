"""A view of the whole file system in which every change goes to an overlay, and is thrown away.

A process of its own, the holder, builds it in new namespaces, which need no privilege.
"""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from shardcheck.protection.system import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8
"""With nodev and noexec. A user namespace may not clear them."""
_NO_FILES = ("/proc", "/sys", "/dev")
_MOST_COPIED = 2**24


@contextmanager
def private_view(shared: list[str]) -> Iterator["subprocess.Popen[bytes] | None"]:
    """Its holder, or None where the system allows no such view."""
    program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as view; view.hold()"
    with tempfile.TemporaryDirectory(prefix="shardcheck-") as scratch:
        command, pipe = [sys.executable, "-c", program, scratch, *shared], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        ) as holder:
            assert holder.stdout
            yield holder if holder.stdout.readline() else None


def written(holder: "subprocess.Popen[bytes]") -> list[str]:
    """The files and folders that differ from the real ones."""
    assert holder.stdin and holder.stdout
    holder.stdin.write(b"\n")
    holder.stdin.flush()
    return list(json.loads(holder.stdout.readline()))


def enter(holder: int) -> None:
    root, *spaces = (
        os.open(f"/proc/{holder}/{n}", os.O_RDONLY) for n in ("root", "ns/user", "ns/mnt")
    )
    is_own_user = os.path.samestat(os.fstat(spaces[0]), os.stat("/proc/self/ns/user"))
    for space in spaces[is_own_user:]:
        call("setns", space, 0)
    os.fchdir(root)
    os.chroot(".")
    for descriptor in (root, *spaces):
        os.close(descriptor)


def hold() -> None:
    """Until its standard input ends. It answers each line with what has been written."""
    scratch, *shared = map(os.path.realpath, sys.argv[1:])
    _unshare()
    view = _View(Path(scratch))
    for folder in ("/", "/dev/shm"):
        view.mirror(Path(folder))
    for path in shared:
        view.bind(Path(path))
    for path in _sockets():
        with suppress(OSError):
            view.bind(Path(path))
    os.chroot(view.root)
    view.note_the_start()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(list(view.written())), flush=True)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)  # With the privilege, other users' files stay writable.
    except OSError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


class _View:
    """An overlay cannot lie on a folder with mounts below it, so such a folder is rebuilt."""

    def __init__(self, scratch: Path) -> None:
        lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
        points = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), n.split()[4]) for n in lines)
        self._above_mounts = {parent for point in points for parent in Path(point).parents}
        self._scratch, self._numbers, self.root = scratch, count(), scratch / "root"
        self._uppers: dict[Path, int] = {}
        self._rebuilt: dict[Path, dict[str, int]] = {}
        """For each folder, when each entry last changed."""
        try:
            self._try_an_overlay()
        except OSError:  # It is an overlay itself, as in a container.
            call("mount", "tmpfs", str(scratch), "tmpfs", 0, None)
            self._try_an_overlay()
        self._uppers.clear()
        self.root.mkdir()

    def _try_an_overlay(self) -> None:
        (trial := self._scratch / "trial").mkdir()
        self._overlay(trial, trial)

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def mirror(self, path: Path) -> None:
        target, status = self._inside(path), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            with suppress(FileExistsError):
                target.symlink_to(os.readlink(path))
        elif not stat.S_ISDIR(status.st_mode):
            if path.is_file() and status.st_size < _MOST_COPIED and os.access(path, os.R_OK):
                shutil.copy2(path, target)
            else:
                target.touch()
                self.bind(path, is_read_only=path.is_file())
        else:
            target.mkdir(exist_ok=True)
            self._mirror_folder(path, target)

    def _mirror_folder(self, path: Path, target: Path) -> None:
        if str(path) in _NO_FILES:
            return self.bind(path)
        try:
            if path not in self._above_mounts:
                return self._overlay(path, target)
            children, self._rebuilt[path] = list(path.iterdir()), {}
        except OSError:
            return self.bind(path, is_read_only=True)
        for child in children:
            with suppress(FileNotFoundError, PermissionError):
                self.mirror(child)

    def _overlay(self, lower: Path, target: Path) -> None:
        upper, work = (self._scratch / f"{name}{next(self._numbers)}" for name in ("upper", "work"))
        upper.mkdir()
        work.mkdir()
        # By descriptor, since a path may hold a comma.
        paths = (f"/proc/self/fd/{os.open(each, os.O_PATH)}" for each in (lower, upper, work))
        layers = "lowerdir={},upperdir={},workdir={}".format(*paths)
        for options in ("redirect_dir=on,volatile", "userxattr,volatile", "userxattr", "index=off"):
            with suppress(OSError):
                call("mount", "overlay", str(target), "overlay", 0, f"{layers},{options}")
                self._uppers[lower] = os.open(upper, os.O_RDONLY)
                return
        raise OSError(f"no overlay can lie on {lower}")

    def note_the_start(self) -> None:
        self._rebuilt = {folder: _times_in(folder) for folder in self._rebuilt}

    def written(self) -> Iterator[str]:
        """From inside the view. What was removed shows as a change of its folder."""
        for lower, upper in self._uppers.items():
            for folder, _, files, _ in os.fwalk(".", dir_fd=upper):
                if "__pycache__" not in folder and (folder != "." or os.listdir(upper)):
                    yield from (str(lower / folder / name) for name in (".", *files))
        for top, before in self._rebuilt.items():
            for name, changed in _times_in(top).items():
                if name not in before or (changed != before[name] and (top / name).is_file()):
                    yield from map(str, (top / name, *(top / name).rglob("*")))

    def bind(self, path: Path, is_read_only: bool = False) -> None:
        target = str(self._inside(path))
        call("mount", str(path), target, None, _BIND | _RECURSIVE, None)
        if is_read_only:
            flags = os.statvfs(path).f_flag & _LOCKED_FLAGS
            call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY | flags, None)


def _times_in(folder: Path) -> dict[str, int]:
    with suppress(OSError):
        return {each.name: each.lstat().st_mtime_ns for each in folder.iterdir()}
    return {}


def _sockets() -> set[str]:
    """One cannot be reached through an overlay."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").splitlines()
    paths = {os.path.realpath(line[line.index("/") :]) for line in lines if " /" in line}
    return {path for path in paths if os.access(path, os.F_OK) and Path(path).is_socket()}
