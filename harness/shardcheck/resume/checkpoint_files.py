"""The files of a run: which are a checkpoint, a copy of them all, and which another run opens."""

import json
import mmap
import os
import shutil
import struct
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardcheck.protection import Protection
from shardcheck.protection.system import call

Stamps = dict[Path, tuple[int, int]]
"""Each file's size, and when it last changed."""
_MAGIC = (b"PK", b"\x80", b"\x93NUMPY", b"\x89HDF", b"\x1f\x8b")
"""The first bytes of zip, which torch writes, and of pickle, numpy, HDF5 and gzip files."""
_IN_ACCESS, _IN_CLOSE_NOWRITE = 1, 16


def stamps(protection: Protection) -> Stamps:
    found = {}
    for path in protection.written():
        with suppress(OSError):
            if (file := protection.outside(path)).is_file() and not file.is_symlink():
                found[path] = (status := file.stat()).st_size, status.st_mtime_ns
    return found


def starts_as_a_save(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(9)
    return file.suffix == ".distcp" or start.startswith(_MAGIC) or start[8:] == b"{"


def is_whole_save(file: Path) -> bool:
    """Whether it has a format in which tensors are saved, and has been written to its end."""
    with suppress(OSError, ValueError), file.open("rb") as opened:
        start, status = opened.read(9), file.stat()
        if file.suffix == ".distcp":  # The metadata comes last, so an older one is another save's.
            written = (path.stat().st_mtime_ns for path in file.parent.glob("*.metadata"))
            return max(written, default=0) >= status.st_mtime_ns
        # The length of a safetensors header may start as any other format does.
        if (
            start.endswith(b"{")
            and (length := int.from_bytes(start[:8], "little")) < status.st_size
        ):
            header = json.loads(b"{" + opened.read(length - 1)).values()
            ends = (entry.get("data_offsets", [0])[-1] for entry in header)
            return status.st_size >= 8 + length + max(ends, default=0)
        if start.startswith(b"PK"):
            return zipfile.is_zipfile(opened)
        return start.startswith(_MAGIC)
    return False


def contains(file: Path, probes: Iterable[str]) -> bool:
    with (
        suppress(OSError, ValueError),
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        return any(data.find(bytes.fromhex(probe)) >= 0 for probe in probes)
    return False


@dataclass
class FileSnapshot:
    """All that a run had written at one moment."""

    folder: Path
    paths: list[Path] = field(default_factory=list)
    removed: dict[Path, set[str]] = field(default_factory=dict)
    """What it had removed from each folder that was there before."""

    @classmethod
    def of(cls, protection: Protection, folder: Path) -> "FileSnapshot":
        copy, due = cls(folder), sorted(protection.written())
        for path in due:
            source, target = protection.outside(path), copy.kept(path)
            if os.path.lexists(target):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):  # A temporary one, or another's.
                if source.is_symlink() or source.is_file():
                    shutil.copy2(source, target, follow_symlinks=False)
                elif not source.is_dir():
                    continue
                elif path.is_dir() and source != path:
                    copy.removed[path] = set(os.listdir(path)) - set(os.listdir(source))
                else:  # It may be an old one under a new name.
                    due += (path / name for name in os.listdir(source))
                copy.paths.append(path)
        return copy

    def kept(self, path: Path) -> Path:
        return self.folder / path.relative_to("/")

    def restore(self, protection: Protection) -> None:
        for folder, names in self.removed.items():
            for name in names:
                protection.remove(folder / name)
        for path in sorted({*self.paths}):
            source, target = self.kept(path), protection.outside(path)
            is_folder = not (source.is_symlink() or source.is_file())
            if is_folder and target.is_dir() and not target.is_symlink():
                continue
            protection.remove(path)  # A link goes too, since what is below it would be real.
            with protection.changing(path) as may:
                if may and is_folder:
                    target.mkdir(exist_ok=True)
                elif may:
                    target.unlink(missing_ok=True)
                    shutil.copy2(source, target, follow_symlinks=False)


@contextmanager
def noting_reads(files: Iterable[Path]) -> Iterator[list[bool]]:
    """The list gets an entry at the end, if any process has read one of them."""
    descriptor, read = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC), list[bool]()
    try:
        for file in files:
            with suppress(FileNotFoundError):
                call("inotify_add_watch", descriptor, str(file), _IN_ACCESS | _IN_CLOSE_NOWRITE)
        yield read
        with suppress(BlockingIOError):
            events = struct.iter_unpack("iIII", os.read(descriptor, 2**16))
            read += [True for _, kind, _, _ in events if kind & (_IN_ACCESS | _IN_CLOSE_NOWRITE)]
    finally:
        os.close(descriptor)
