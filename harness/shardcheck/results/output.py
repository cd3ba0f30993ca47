"""Writes a file of ours so that it is whole, or else as it was."""

import errno
import os
import shutil
from pathlib import Path

_DESCRIPTORS = ("/dev/std", "/dev/fd/", "/proc/")


class ResultsError(Exception):
    """The file cannot be read or written. The message names it and says why."""


def is_stream(path: Path) -> bool:
    """A device, a pipe or an open descriptor, which can only be written from start to end."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or str(path).startswith(_DESCRIPTORS)


def require_ours(path: Path, mark: str) -> None:
    """Refuses to replace a file that we did not write. Ours have a mark near their start."""
    if path.is_dir():
        raise ResultsError(f"{path} is a folder. Name a file.")
    if path.is_block_device():
        raise ResultsError(f"{path} is a disk. Name a file.")
    if not is_stream(path) and path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            start = b"".join(file.read(400).split())
        if "".join(mark.split()).encode() not in start:
            raise ResultsError(
                f"{path} holds something else than shardcheck would write there. Name another "
                "file, or delete it."
            )


def write(path: Path, content: bytes) -> None:
    try:
        if is_stream(path):
            with path.open("ab") as stream:
                stream.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> ResultsError:
    stays = ". It keeps what was last written whole." if os.path.isfile(path) else ""
    return ResultsError(f"cannot write {path}: {error.strerror}{stays}")


def _replace(path: Path, content: bytes) -> None:
    if path.is_symlink():  # It could not be resolved.
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".shardcheck-{os.getpid()}")
    try:
        draft.write_bytes(content)
        if not _moves(draft, path):
            draft.unlink()  # It has shown that there is room.
            path.write_bytes(content)
    finally:
        draft.unlink(missing_ok=True)


def _moves(draft: Path, path: Path) -> bool:
    """Moves a draft into place, and says whether it could.

    It does not replace a file that has other names, or that is mounted.
    """
    if path.exists():
        if path.stat().st_nlink > 1:
            return False
        shutil.copymode(path, draft)
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True
