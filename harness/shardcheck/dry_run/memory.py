"""From a rank's log of allocations to its peak, and to what makes that up."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy

from shardcheck.protocol.dry_run import KINDS
from shardcheck.protocol.wording import amount

_LARGEST, _POINTS = 5, 400
NEVER = numpy.iinfo(numpy.int64).max
_OF_PURPOSE = {1: "parameters", 2: "cuBLAS's workspaces", 3: "kernels' temporaries"}
"""The kinds that the device knows by itself. The first is a freed storage that FSDP fills again."""


class Place(IntEnum):
    """The kind of memory that an allocation is in."""

    DEVICE, PINNED, HOST = range(3)


def usage_over_time(rows: numpy.ndarray, length: int = 0) -> numpy.ndarray:
    """The bytes of these rows that are in use at each time."""
    freed = rows[rows["released"] != NEVER]
    last = max(rows["allocated"].max(initial=0), freed["released"].max(initial=0))
    changes = numpy.zeros(max(length, last + 1), numpy.int64)
    changes[rows["allocated"]], changes[freed["released"]] = rows["size"], -freed["size"]
    return changes.cumsum()


@dataclass
class Interval:
    """A part of the run, from this time on. Times count allocations and releases."""

    start: int
    step: int
    kind: str
    """The kind of what is allocated in this interval, unless it is known to be something else."""
    phase: str = "in"
    """The words before "step 3", as in "in the evaluation after"."""


@dataclass
class MemoryLog:
    """A rank's allocations, with the kind, the line and the step of each.

    `allocations` has the device's rows of `DryDevice.allocations`.
    """

    allocations: numpy.ndarray
    stretches: list[Interval]
    known: dict[int, str]
    """The kinds of some rows."""
    lines: Sequence[str]

    @cached_property
    def _kinds(self) -> numpy.ndarray:
        rows, starts = self.allocations, [stretch.start for stretch in self.stretches]
        usual = numpy.array([KINDS.index(stretch.kind) for stretch in self.stretches])
        kinds = usual[numpy.searchsorted(starts, rows["allocated"], "right") - 1]
        for purpose, kind in _OF_PURPOSE.items():
            kinds[rows["purpose"] == purpose] = KINDS.index(kind)
        for row, kind in self.known.items():
            if 0 <= row < len(kinds):
                kinds[row] = KINDS.index(kind)
        return kinds

    def _usage(self, rows: numpy.ndarray) -> numpy.ndarray:
        return usage_over_time(rows, self._length)

    @cached_property
    def _length(self) -> int:
        return max(len(usage_over_time(self.allocations)), self.stretches[-1].start + 1)

    @cached_property
    def _total(self) -> numpy.ndarray:
        return self._usage(self.allocations)

    @property
    def peak(self) -> int:
        return int(self._total.max())

    @cached_property
    def _time_of_peak(self) -> int:
        return int(self._total.argmax())

    def _alive_at_peak(self) -> list[tuple[Any, str]]:
        rows, time = self.allocations, self._time_of_peak
        alive = (rows["allocated"] <= time) & (time < rows["released"])
        return [(row, KINDS[k]) for row, k in zip(rows[alive], self._kinds[alive], strict=True)]

    def at_peak(self) -> dict[str, int]:
        sizes = dict.fromkeys(KINDS, 0)
        for row, kind in self._alive_at_peak():
            sizes[kind] += int(row["size"])
        return sizes

    def largest(self) -> list[list[Any]]:
        """Allocations of one kind from one line count together."""
        sizes, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        for row, kind in self._alive_at_peak():
            if line := self.lines[row["line"]]:
                sizes[kind, line] += int(row["size"])
                counts[kind, line] += 1
        return [[size, counts[key], *key] for key, size in sizes.most_common(_LARGEST)]

    def _interval_at(self, time: int) -> Interval:
        return self.stretches[bisect_right(self.stretches, time, key=lambda s: s.start) - 1]

    def _when(self, row: int) -> str:
        """An allocation too small to have a line gets that of the last one before it."""
        rows = self.allocations[: row + 1]
        part, lines = self._interval_at(rows[-1]["allocated"]), rows["line"][rows["line"] > 0]
        when = f"{part.phase} step {part.step:,}" if part.step else "before the first step"
        return f"{when}, at {self.lines[lines[-1]]}" if len(lines) else when

    def _row_at(self, time: int) -> int:
        return int(numpy.searchsorted(self.allocations["allocated"], time))

    def moment(self) -> str:
        return self._when(self._row_at(self._time_of_peak)) if self.peak else ""

    def request(self, row: int) -> str:
        time, size = (int(self.allocations[row][name]) for name in ("allocated", "size"))
        used = amount(int(self._total[time]) - size)
        return f"{self._when(row)}, which asks for {amount(size)} with {used} in use"

    def made_between(self, start: int, end: int) -> list[int]:
        """The rows of that time which are still alive, the largest first."""
        rows = self.allocations
        is_new = (start <= rows["allocated"]) & (rows["allocated"] < end)
        alive = numpy.flatnonzero(is_new & (rows["released"] == NEVER))
        return sorted(alive.tolist(), key=lambda row: -rows["size"][row])

    def timeline(self) -> list[list[int]]:
        """Returns the bytes of each kind through the step with the peak.

        Each point is the fullest moment of its span, so the peak is among them.
        """
        step = self._interval_at(self._time_of_peak).step
        start = next(each.start for each in self.stretches if each.step == step)
        end = next((each.start for each in self.stretches if each.step > step), self._length)
        spans = numpy.array_split(numpy.arange(start, end), _POINTS)
        times = [span[self._total[span].argmax()] for span in spans if len(span)]
        kinds = [self._usage(self.allocations[self._kinds == k])[times] for k in range(len(KINDS))]
        return [list(map(int, point)) for point in zip(*kinds, strict=True)]
