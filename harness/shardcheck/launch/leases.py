"""Disjoint devices for the workers of one run. The system frees a dead worker's file locks."""

import time
from pathlib import Path

from filelock import FileLock, Timeout

_TURN = 5.0
"""Seconds that a pool may keep its devices while another worker waits."""
_RETRY_EVERY = 0.02


class Lease:
    """Blocks until `wanted` of the `total` devices are free, and holds them until released."""

    def __init__(
        self, folder: Path, device_type: str, wanted: int, total: int, aligned: bool = False
    ) -> None:
        self._queue = FileLock(folder / f"{device_type}.queue")
        self._locks = [FileLock(folder / f"{device_type}.{device}") for device in range(total)]
        self.devices: list[int] = []
        # Only the head of the queue gathers devices, so small worlds cannot starve a large one.
        with self._queue.acquire(poll_interval=_RETRY_EVERY):
            try:
                while not (self._take_block if aligned else self._gather)(wanted):
                    time.sleep(_RETRY_EVERY)
            except BaseException:
                self.release()
                raise
        self.devices.sort()
        self._since = time.monotonic()

    def _gather(self, wanted: int) -> bool:
        for device, lock in enumerate(self._locks):
            if len(self.devices) < wanted and not lock.is_locked and _try_to_acquire(lock):
                self.devices.append(device)
        return len(self.devices) == wanted

    def _take_block(self, wanted: int) -> bool:
        for first in range(0, len(self._locks) - wanted + 1, wanted):
            if all(map(_try_to_acquire, self._locks[first : first + wanted])):
                self.devices = list(range(first, first + wanted))
                return True
            self.release()
        return False

    def is_overdue(self) -> bool:
        """Whether it has had its turn and another worker is waiting."""
        if time.monotonic() - self._since < _TURN:
            return False
        nobody_waits = _try_to_acquire(self._queue)
        self._queue.release()
        return not nobody_waits

    def release(self) -> None:
        for lock in self._locks:
            lock.release()


def _try_to_acquire(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
