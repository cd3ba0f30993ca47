"""A view of the whole file system in which changes go to overlays, and are thrown away.

`mounts.py` builds it. An overlay does not do all that the files below it would, so the guard tells
the view of each change beforehand, and the view makes up the difference.
"""

import ctypes
import errno
import json
import os
import select
import shutil
import site
import stat
import struct
import subprocess
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from shardcheck.protection import mounts
from shardcheck.protection.syscalls import Effect
from shardcheck.protection.system import call, python_calling

_PATIENCE = 30.0
"""For the holder, which a dead network mount can stop."""
_MOST_ENTRIES, _MOST_OF_A_FOLDER = 20_000, 2_000
_CAPABILITIES = 0x20080522
_ONLY_IN_A_VIEW = (errno.EXDEV, errno.EOVERFLOW, errno.EBUSY)


@contextmanager
def private_view(scratch: Path, shared: list[str], is_guarded: bool) -> Iterator["View"]:
    """Yields a view. It raises `OSError` if the system allows none that works in this folder."""
    (scratch := scratch.resolve() / "view").mkdir()
    command, pipe = python_calling(mounts.hold, str(scratch)), subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
    ) as holder:
        try:
            yield (view := View(holder, scratch, shared, is_guarded))
            view.keep_bytecode()
        finally:
            holder.kill()


def enter(holder: int, root: str) -> None:
    spaces = [os.open(f"/proc/{holder}/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]
    is_own_user = os.path.samestat(os.fstat(spaces[0]), os.stat("/proc/self/ns/user"))
    for space in spaces[is_own_user:]:
        call("setns", space, 0)
    os.chroot(root)
    os.chdir("/")
    for descriptor in spaces:
        os.close(descriptor)
    if os.geteuid():  # A user namespace has given it every capability, which an exec would drop.
        call("capset", struct.pack("Ii", _CAPABILITIES, 0), (ctypes.c_uint32 * 6)())


class View:
    """The controller's side. Paths are as the ranks see them."""

    def __init__(
        self, holder: "subprocess.Popen[bytes]", scratch: Path, shared: list[str], is_guarded: bool
    ) -> None:
        self._holder, self._holders_root = holder, Path(f"/proc/{holder.pid}/root")
        self.address = holder.pid, str(scratch / "root")
        self.scratch = self._holders_root / scratch.relative_to("/")
        self.root, self._real_points = self.scratch / "root", mounts.mount_points()
        self._maps_all_ids = not self._answer() or _map_ids(holder.pid)
        places = [Path.cwd(), Path(tempfile.gettempdir()).resolve()]
        prepared = [] if self._maps_all_ids else [*places, *self._foreign_below(places[0])]
        self._ask("build", shared=shared, prepared=prepared, is_guarded=is_guarded)
        for folder in places:
            if not self.is_private(folder):  # It may be only a folder above that was in the way.
                with suppress(OSError):
                    self._ask("cover", folder=folder, prepared=prepared)
            if self.is_private(folder) and os.access(folder, os.W_OK):
                self._try_to_save_in(self.outside(folder))
        self._at_the_start = set(self._in_layers())

    def _ask(self, method: str, **arguments: object) -> None:
        assert self._holder.stdin
        self._holder.stdin.write(f"{json.dumps([method, arguments], default=str)}\n".encode())
        self._holder.stdin.flush()
        self._layers: mounts.Layers = {
            Path(point): upper and self._holders_root / upper.lstrip("/")
            for point, upper in self._answer()
        }

    def _answer(self) -> Any:
        answers = self._holder.stdout
        assert answers
        if not (select.select([answers], [], [], _PATIENCE)[0] and (line := answers.readline())):
            raise OSError(errno.EBUSY, "the private view does not answer")
        if isinstance(answer := json.loads(line), str):
            raise OSError(errno.EBUSY, answer)
        return answer

    @staticmethod
    def _try_to_save_in(folder: Path) -> None:
        """Some file systems take an overlay, and then fail under it."""
        draft, saved = (folder / f".{uuid.uuid4().hex}" for _ in range(2))
        for path in (saved, saved, draft):
            path.write_text("a trial")
        draft.replace(saved).unlink()

    def outside(self, path: Path) -> Path:
        """Returns the path by which the controller reaches a file in the view.

        No folder on the way may be a link, which would lead out of the view.
        """
        return self.root / path.relative_to("/")

    def is_private(self, path: Path) -> bool:
        return bool(self._layers[mounts.nearest(path, self._layers)])

    def written(self) -> list[Path]:
        """What differs from the real files. A removal shows as a change of its folder."""
        changed = [path for path, _ in set(self._in_layers()) - self._at_the_start]
        return [path for path in changed if "__pycache__" not in path.parts]

    def keep_bytecode(self) -> None:
        """Copies out the bytecode that Python has cached for installed packages.

        uv installs none, and each run would otherwise compile torch and its neighbours again.
        """
        installed = [
            Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())
        ]
        for path in (path for path, _ in self._in_layers() if path.match("__pycache__/*.pyc")):
            if any(map(path.is_relative_to, installed)):
                with suppress(OSError):  # As in Python, a cache that cannot be written is no error.
                    path.parent.mkdir(exist_ok=True)
                    draft = path.with_name(f"{path.name}.{os.getpid()}")
                    shutil.copy(self.outside(path), draft)
                    draft.replace(path)

    def _in_layers(self) -> Iterator[tuple[Path, int]]:
        """Yields each path in the private layers, with the time of its last change."""
        for point, upper in self._layers.items():
            for folder, _, files in os.walk(upper) if upper else ():
                for path in (Path(folder, name) for name in (".", *files)):
                    with suppress(OSError):
                        yield point / path.relative_to(str(upper)), path.lstat().st_ctime_ns

    def prepare(self, path: Path, effect: Effect) -> None:
        """Let the change succeed here if it would on the real files."""
        if effect is Effect.ENTER:
            return self._make_changeable(path)
        if effect is Effect.RENAME and self._has_real_mounts_below(path):
            raise OSError(errno.EBUSY, "real files would move to a path that counts as private")
        if not self.is_private(path.parent):
            return
        inside, is_removed = self.outside(path), effect is Effect.REMOVE
        is_folder = not inside.is_symlink() and inside.is_dir()
        self._make_changeable(
            path if is_folder and effect is Effect.SET_ATTRIBUTES else path.parent
        )
        if effect is Effect.CREATE or not os.path.lexists(inside):
            return
        is_ours = path in self._layers and path not in self._real_points
        if is_folder and is_ours and is_removed and not any(inside.iterdir()):
            self._ask("detach", point=path)
        elif path in self._layers and inside.is_file() and (is_ours or not is_removed):
            self._ask("detach", point=path)
            if not is_removed:
                self._copy_up(path, source=path, effect=effect)
        elif not (is_folder or is_removed) and self._is_foreign(inside):
            is_written = effect in (Effect.WRITE, Effect.OVERWRITE)
            if os.access(inside, os.W_OK) if is_written else os.access(path.parent, os.W_OK):
                self._copy_up(path, source=inside, effect=effect)

    def _has_real_mounts_below(self, folder: Path) -> bool:
        bound = (point for point, upper in self._layers.items() if not upper)
        return any(str(point).startswith(f"{folder}/") for point in (*self._real_points, *bound))

    def _is_foreign(self, path: Path) -> bool:
        """An overlay can copy up only what has an owner and a group that its namespace knows."""
        if self._maps_all_ids:
            return False
        status = path.lstat()
        return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())

    def _foreign_below(self, top: Path) -> list[Path]:
        """The nearest folders, since a tree may hold millions."""
        found, due, seen = [], deque([top]), 0
        while due and seen < _MOST_ENTRIES:
            with suppress(OSError), os.scandir(folder := due.popleft()) as listing:
                entries = list(islice(listing, _MOST_OF_A_FOLDER))
                seen += len(entries)
                due += (Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))
                if self._is_foreign(folder) and os.access(folder, os.W_OK):
                    found.append(folder)
        return found

    def _make_changeable(self, folder: Path) -> None:
        point = mounts.nearest(folder, self._layers)
        if self._maps_all_ids or not (upper := self._layers[point]):
            return
        below = [each for each in (folder, *folder.parents) if point in each.parents]
        missing = [each for each in below if not (upper / each.relative_to(point)).exists()]
        is_real = self.outside(folder).is_dir() and os.access(folder, os.W_OK)
        if is_real and any(map(self._is_foreign, missing)):
            self._ask("cover", folder=folder, prepared=self._foreign_below(folder))

    def _copy_up(self, path: Path, source: Path, effect: Effect) -> None:
        draft = self._draft_of(path)
        if effect is Effect.OVERWRITE:
            draft.touch()
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        draft.replace(self.outside(path))

    def _draft_of(self, path: Path) -> Path:
        return self.outside(path).with_name(f".{uuid.uuid4().hex}")

    def separates(self, source: Path, target: Path) -> bool:
        """Whether the kernel might refuse a rename that it allows on the real files."""
        real = {mounts.nearest(path.parent, self._real_points) for path in (source, target)}
        ours = {mounts.nearest(path, self._layers) for path in (source, source.parent, target)}
        if len(real) > 1 or self._real_points.keys() & {source, target}:
            return False
        return len(ours) > 1 or (self.is_private(source) and self.outside(source).is_dir())

    def rename(self, source: Path, target: Path) -> None:
        """Renames a file within the view, by copying if need be.

        The target still appears whole, and at once.
        """
        old, new = self.outside(source), self.outside(target)
        if target in self._layers:  # `prepare` has detached it, unless it is a folder with entries.
            number = errno.ENOTEMPTY if old.is_dir() and not old.is_symlink() else errno.EISDIR
            raise OSError(number, os.strerror(number))
        try:
            if any(point.is_relative_to(source) for point in self._layers):
                raise OSError(errno.EBUSY, "from outside, a rename would take its mounts along")
            old.rename(new)
        except OSError as error:
            if error.errno not in _ONLY_IN_A_VIEW:
                raise
            draft = self._draft_of(target)
            try:
                if old.is_symlink() or not old.is_dir():
                    shutil.copy2(old, draft, follow_symlinks=False)
                else:
                    shutil.copytree(old, draft, symlinks=True)
                draft.rename(new)
            finally:
                self._remove(target.with_name(draft.name))
            self._remove(source)

    def link(self, source: Path, target: Path) -> None:
        if os.path.lexists(new := self.outside(target)):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        shutil.copy2(self.outside(source), new, follow_symlinks=False)

    def _remove(self, path: Path) -> None:
        inside = self.outside(path)
        if is_folder := not inside.is_symlink() and inside.is_dir():
            if not os.access(inside, os.W_OK):
                inside.chmod(stat.S_IRWXU)
            for name in os.listdir(inside):
                self._remove(path / name)
        self.prepare(path, Effect.REMOVE)
        inside.rmdir() if is_folder else inside.unlink(missing_ok=True)


def _map_ids(holder: int) -> bool:
    """Let its namespace know all users and groups if we may, or else ours. Returns which."""
    ours, folder = {"uid_map": os.geteuid(), "gid_map": os.getegid()}, Path(f"/proc/{holder}")
    maps_all = True
    for name, own in ours.items():
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        try:
            (folder / name).write_text("".join(f"{first} {first} {n}\n" for first, _, n in ranges))
        except PermissionError:
            maps_all = False
            (folder / "setgroups").write_text("deny")
            (folder / name).write_text(f"{own} {own} 1")
    return maps_all
