"""A view of the whole file system in which every change goes to an overlay, and is thrown away.

A process of its own, the holder, builds it in new namespaces, which need no privilege.
"""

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
def private_view(shared: list[str]) -> Iterator[int | None]:
    """The holder's process id, or None where the system allows no such view."""
    program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as view; view.hold()"
    with tempfile.TemporaryDirectory(prefix="shardcheck-") as scratch:
        command, pipe = [sys.executable, "-c", program, scratch, *shared], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        ) as holder:
            assert holder.stdout
            yield holder.pid if holder.stdout.readline() else None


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
    """Until its standard input ends."""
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
    print("ready", flush=True)
    sys.stdin.read()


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
        try:
            self._try_an_overlay()
        except OSError:  # It is an overlay itself, as in a container.
            call("mount", "tmpfs", str(scratch), "tmpfs", 0, None)
            self._try_an_overlay()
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
            children = list(path.iterdir())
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
                return
        raise OSError(f"no overlay can lie on {lower}")

    def bind(self, path: Path, is_read_only: bool = False) -> None:
        target = str(self._inside(path))
        call("mount", str(path), target, None, _BIND | _RECURSIVE, None)
        if is_read_only:
            flags = os.statvfs(path).f_flag & _LOCKED_FLAGS
            call("mount", None, target, None, _REMOUNT | _BIND | _READ_ONLY | flags, None)


def _sockets() -> set[str]:
    """One cannot be reached through an overlay."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").splitlines()
    paths = {os.path.realpath(line[line.index("/") :]) for line in lines if " /" in line}
    return {path for path in paths if os.access(path, os.F_OK) and Path(path).is_socket()}
