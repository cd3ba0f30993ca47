"""The process that builds a private view in namespaces of its own, and holds it open.

It takes requests on its standard input, and answers each with the view's layers, or with the text
of the error that stopped it.
"""

import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Container, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from shardcheck.protection.system import call

Layers = dict[Path, Path | None]
"""For each mount point of the view, the folder that takes its changes. None means it is real."""

_NEW_MOUNTS, _NEW_USERS, _LAZILY = 0x20000, 0x10000000, 2
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _SLAVE = 1, 32, 4096, 16384, 1 << 18, 1 << 19
_LOCKED_FLAGS = os.ST_NOSUID | 4 | 8
"""The mount flags nosuid, nodev and noexec, which a user namespace may not clear."""
_OF_THE_KERNEL = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
_OVERLAY_OPTIONS = ("redirect_dir=on,volatile", "userxattr,volatile", "userxattr", "index=off")
_MOST_COPIED = 2**24


def mount_points() -> dict[Path, str]:
    """Returns the mount points, each with the type of its file system."""
    lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").split("\n")[:-1]
    points = {line.split(" ")[4]: line.partition(" - ")[2].split(" ")[0] for line in lines}
    escape = re.compile(r"\\([0-7]{3})")
    return {Path(escape.sub(lambda m: chr(int(m[1], 8)), p)): kind for p, kind in points.items()}


def nearest(path: Path, points: Container[Path]) -> Path:
    """The mount point that holds it."""
    return next((each for each in (path, *path.parents) if each in points), Path("/"))


def hold(scratch: str) -> None:
    try:
        _answer(_unshare())
    except OSError as error:
        return _answer(f"it allows no user namespaces: {error}")
    mounts = Mounts(Path(scratch))
    for method, arguments in map(json.loads, sys.stdin):
        try:
            getattr(mounts, method)(**arguments)
            _answer(list(mounts.layers.items()))
        except OSError as error:
            _answer(str(error))


def _answer(answer: object) -> None:
    print(json.dumps(answer, default=str), flush=True)


def _unshare() -> bool:
    """Returns whether that took a user namespace, whose ids only our parent can map."""
    try:
        call("unshare", _NEW_MOUNTS)  # With the privilege, other users' files stay writable.
    except OSError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        return True
    return False


class Mounts:
    """Mirrors the real tree below `scratch/root`, with an overlay wherever one can lie."""

    def __init__(self, scratch: Path) -> None:
        self.layers: Layers = {}
        self._scratch, self._root, self._numbers = scratch, scratch / "root", count()
        self._points, self._prepared = mount_points(), list[Path]()
        self._room_for_copies = _MOST_COPIED

    def build(self, shared: list[str], prepared: list[str], is_guarded: bool) -> None:
        """`shared` paths stay real. With no guard, whatever else is real becomes read-only."""
        # A slave gets what the system mounts later, on demand. That could not be made read-only.
        call("mount", None, "/", None, _RECURSIVE | (_SLAVE if is_guarded else _PRIVATE), None)
        try:
            self._try_an_overlay()
        except OSError:  # It is an overlay itself, as in a container.
            call("mount", "tmpfs", str(self._scratch), "tmpfs", 0, "mode=700")
            self._try_an_overlay()
        self._root.mkdir()
        self._prepared = list(map(Path, prepared))
        self._mirror(Path("/"))
        if _SHARED_MEMORY.is_dir():
            self._mirror_shared_memory(_SHARED_MEMORY.resolve())
        if not is_guarded:
            self._make_the_real_read_only()
        for path in map(Path, shared):
            with suppress(FileNotFoundError, PermissionError):  # A socket may be out of our reach.
                self._bind(path)

    def cover(self, folder: str, prepared: list[str]) -> None:
        """Lay a new overlay on a folder in which nothing has changed yet."""
        path, self._prepared = Path(folder), list(map(Path, prepared))
        below = _outermost(self.layers, below=path)
        opened = {point: os.open(self._inside(point), os.O_PATH) for point in below}
        self._overlay(path, self._scratch)
        for point, descriptor in opened.items():
            source, target = f"/proc/self/fd/{descriptor}", str(self._inside(point))
            call("mount", source, target, None, _BIND | _RECURSIVE, None)
            os.close(descriptor)

    def detach(self, point: str) -> None:
        call("umount2", str(self._inside(Path(point))), _LAZILY)
        del self.layers[Path(point)]

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_folder(self, parent: Path) -> Path:
        (folder := parent / str(next(self._numbers))).mkdir()
        return folder

    def _try_an_overlay(self) -> None:
        trial = self._new_folder(self._scratch)
        _mount_overlay(trial, trial, *(self._new_folder(self._scratch) for _ in range(2)))

    def _mirror(self, path: Path) -> None:
        """Mirrors a real mount in the view, on a mount point that is there already."""
        if path in _OF_THE_KERNEL:
            return self._bind(path)
        if not path.is_dir():
            return self._bind(path, is_read_only=path.is_file())
        inner = _outermost(self._points, below=path)
        try:
            self._overlay(path, self._scratch)
        except OSError:
            if inner and self._can_be_rebuilt(path):
                return self._rebuild(path)
            self._bind(path)
        for point in inner:
            with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
                self._mirror(point)

    def _can_be_rebuilt(self, path: Path) -> bool:
        """Whether a folder can be rebuilt entry by entry. We must be able to list it."""
        return os.access(path, os.R_OK | os.X_OK) and self._points.get(path) != "autofs"

    def _rebuild(self, path: Path) -> None:
        """Rebuilds a folder in the view, entry by entry.

        Without privileges, no overlay can lie on a folder with mounts below it.
        """
        self.layers[path] = folder = self._new_folder(self._scratch)
        call("mount", str(folder), str(self._inside(path)), None, _BIND, None)
        for child in path.iterdir():
            with suppress(FileNotFoundError, PermissionError):
                self._rebuild_entry(child, self._inside(child), child.lstat())

    def _rebuild_entry(self, path: Path, target: Path, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and status.st_size <= self._room_for_copies:
            with suppress(OSError):  # Some cannot be read, such as /run/netns/*. They are bound.
                shutil.copy2(path, target)
                self._room_for_copies -= status.st_size
                return
        if stat.S_ISLNK(status.st_mode):
            target.symlink_to(os.readlink(path))
        elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            os.mknod(target, status.st_mode)
        else:
            target.mkdir() if stat.S_ISDIR(status.st_mode) else target.touch()
            self._mirror(path)

    def _mirror_shared_memory(self, path: Path) -> None:
        """Mirrors /dev/shm. Its changes stay in memory, as loaders and NCCL need them to."""
        memory, size = self._new_folder(self._scratch), shutil.disk_usage(path).total
        with suppress(OSError):
            call("mount", "tmpfs", str(memory), "tmpfs", 0, f"size={size}")
            self._overlay(path, memory)

    def _overlay(self, path: Path, scratch: Path) -> None:
        upper, work = self._new_folder(scratch), self._new_folder(scratch)
        # The kernel copies no folder up whose owner or group is unknown here, so we do that.
        chains = (
            (folder, *folder.parents) for folder in self._prepared if folder.is_relative_to(path)
        )
        folders = {folder for chain in chains for folder in chain if folder.is_relative_to(path)}
        for folder in sorted(folders | {path}):
            (copy := upper / folder.relative_to(path)).mkdir(exist_ok=True)
            with suppress(OSError):
                status = folder.stat()
                copy.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
                os.chown(copy, status.st_uid, status.st_gid)
        _mount_overlay(path, self._inside(path), upper, work)
        self.layers[path] = upper

    def _bind(self, path: Path, is_read_only: bool = False) -> None:
        call("mount", str(path), str(self._inside(path)), None, _BIND | _RECURSIVE, None)
        self.layers[path] = None
        if is_read_only:
            _make_read_only(self._inside(path))

    def _make_the_real_read_only(self) -> None:
        """Makes the real files read-only inside the view.

        Each mount has its own flag. Devices can be written all the same.
        """
        for point in (point for point in mount_points() if point.is_relative_to(self._root)):
            path = "/" / point.relative_to(self._root)
            if not (self.layers[nearest(path, self.layers)] or path.is_relative_to("/proc")):
                with suppress(FileNotFoundError, PermissionError):  # Nor can the script reach it.
                    point.stat()
                    _make_read_only(point)


def _outermost(points: Iterable[Path], below: Path) -> list[Path]:
    inner = {point for point in points if below in point.parents}
    return [point for point in inner if inner.isdisjoint(point.parents)]


def _mount_overlay(lower: Path, target: Path, upper: Path, work: Path) -> None:
    descriptors = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]
    layers = "lowerdir={},upperdir={},workdir={}".format(  # A path might hold a comma.
        *(f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    )
    try:
        for options in _OVERLAY_OPTIONS:
            with suppress(OSError):
                call("mount", "overlay", str(target), "overlay", 0, f"{layers},{options}")
                return
        raise OSError(f"no overlay can lie on {lower}")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _make_read_only(point: Path) -> None:
    flags = os.statvfs(point).f_flag & _LOCKED_FLAGS
    try:
        call("mount", None, str(point), None, _REMOUNT | _BIND | _READ_ONLY | flags, None)
    except OSError as error:  # Not the errors that mean "out of reach": there must be no view then.
        raise OSError(f"{point} cannot be made read-only: {error}") from None
