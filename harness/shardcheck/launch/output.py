"""What a rank printed, in bounded memory."""

import os
import select

_KEPT = 32 * 1024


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
