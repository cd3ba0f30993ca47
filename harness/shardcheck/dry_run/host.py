"""The memory of the host that a rank would use, although its large tensors have none here."""

import os
import resource
import sys
from collections import Counter
from contextlib import suppress

import numpy
import psutil

from shardcheck.dry_run.memory import Place, usage_over_time

_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024


class HostMemory:
    """What is real is measured, and the tensors that have no values are taken from the log."""

    def __init__(self) -> None:
        self._workers = 0

    def look_at_workers(self) -> None:
        """A loader's workers are children, which share much of the rank's memory."""
        total = 0
        for child in psutil.Process(os.getpid()).children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
        self._workers = max(self._workers, total)

    def at_peak(self, rows: numpy.ndarray) -> dict[str, int]:
        return {
            "large tensors": int(usage_over_time(rows[rows["place"] == Place.HOST]).max()),
            "pinned memory": _pinned(rows[rows["place"] == Place.PINNED]),
            "the process": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT,
            "loaders' workers": self._workers,
        }


def _pinned(rows: numpy.ndarray) -> int:
    """torch rounds each up to a power of two, and keeps it for a later one of that size."""
    sizes = 2 ** numpy.ceil(numpy.log2(rows["size"])).astype(numpy.int64)
    blocks = Counter[int]()
    for size in numpy.unique(sizes).tolist():
        own = rows[sizes == size].copy()
        own["size"] = 1
        blocks[size] = int(usage_over_time(own).max())
    return sum(size * count for size, count in blocks.items())
