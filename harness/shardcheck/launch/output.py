"""What a child wrote: to its pipes, kept in bounded memory, and to the files that it shares."""

import fcntl
import mmap
import os
import select
import tempfile
from contextlib import suppress

_KEPT = 32 * 1024
_HOLE = 256 * 1024


class Output:
    """Drains one pipe, and keeps the first and last bytes since it was last taken."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._head = self._tail = b""
        self._dropped = 0

    def is_readable(self) -> bool:
        return bool(self._poll.poll(0))

    def read(self) -> bytes | None:
        """What is in the pipe now; None once every writer is gone."""
        try:
            return os.read(self.descriptor, 1 << 20) or None
        except BlockingIOError:
            return b""

    def keep(self, data: bytes) -> None:
        room = _KEPT - len(self._head)
        self._head += data[:room]
        tail = self._tail + data[room:]
        self._tail = tail[-_KEPT:]
        self._dropped += len(tail) - len(self._tail)

    def take(self) -> str:
        if not self._head:
            return ""
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        self._head, self._tail, self._dropped = b"", b"", 0
        return text


class SharedFile:
    """A nameless file that a child appends to, and that outlives it."""

    def __init__(self, folder: str) -> None:
        if hasattr(os, "memfd_create"):  # A disk's bookkeeping would slow every collective.
            self.descriptor = os.memfd_create("shardcheck")
        else:
            self.descriptor, path = tempfile.mkstemp(dir=folder)
            os.unlink(path)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._offset = self._freed = 0

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def take(self) -> str:
        """The whole lines written since the last call."""
        if not (unread := self.size() - self._offset):
            return ""
        data = os.pread(self.descriptor, unread, self._offset)
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        self._free_what_was_taken()
        return lines.decode(errors="replace")

    def _free_what_was_taken(self) -> None:
        """A hole, since the child may be appending. A script's journal is never trimmed."""
        length = (self._offset - self._freed) // _HOLE * _HOLE
        if length and hasattr(mmap, "MADV_REMOVE"):
            # Some sandboxes' kernels make no holes.
            with suppress(OSError), mmap.mmap(self.descriptor, length, offset=self._freed) as taken:
                taken.madvise(mmap.MADV_REMOVE)
            self._freed += length

    def trim(self) -> None:
        """Give the space back. Only while the child is not writing."""
        if 1 << 20 < self._offset == self.size():
            os.ftruncate(self.descriptor, 0)
            self._offset = self._freed = 0
