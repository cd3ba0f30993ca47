"""Disjoint devices for the workers of one run. The system frees a dead worker's file locks."""

import fcntl
import time
from pathlib import Path
from typing import IO

_TURN = 5.0
"""Seconds that a pool may keep its devices while another worker waits."""


class Lease:
    """Blocks until `wanted` of the `total` devices are free."""

    def __init__(self, folder: Path, device_type: str, wanted: int, total: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._queue = folder / f"{device_type}.queue"
        self._held: dict[int, IO[str]] = {}
        # Only the head of the queue gathers devices, so small worlds cannot starve a large one.
        with self._queue.open("a") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            try:
                while not self._gather(folder / device_type, wanted, total):
                    time.sleep(0.02)
            except BaseException:
                self.release()
                raise
        self.devices = sorted(self._held)
        self._since = time.monotonic()

    def _gather(self, stem: Path, wanted: int, total: int) -> bool:
        for device in range(total):
            if device not in self._held and (lock := _try_lock(Path(f"{stem}.{device}"))):
                self._held[device] = lock
                if len(self._held) == wanted:
                    return True
        return False

    def is_overdue(self) -> bool:
        """Whether it has had its turn and another worker is waiting."""
        if time.monotonic() - self._since < _TURN:
            return False
        if queue := _try_lock(self._queue):
            queue.close()
        return queue is None

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].close()


def _try_lock(path: Path) -> IO[str] | None:
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
