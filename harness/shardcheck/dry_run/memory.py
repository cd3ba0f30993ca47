"""From a rank's log of allocations to its peak, and to what makes that up."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy

from shardcheck.protocol.dry_run import KINDS
from shardcheck.protocol.wording import amount

_LARGEST, _POINTS = 5, 400
_NEVER = numpy.iinfo(numpy.int64).max


@dataclass
class Interval:
    """A part of the run, from this time on. Times count allocations and releases."""

    start: int
    step: int
    kind: str
    """Of what is allocated here, unless it is known to be something else."""


@dataclass
class MemoryLog:
    """`allocations` has the rows that `DryDevice.allocations` gives."""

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
        kinds[rows["is_refill"] == 1] = KINDS.index("parameters")  # As FSDP gathers them.
        for row, kind in self.known.items():
            if 0 <= row < len(kinds):
                kinds[row] = KINDS.index(kind)
        return kinds

    def _usage(self, rows: numpy.ndarray) -> numpy.ndarray:
        """The bytes of these rows that are in use at each time."""
        changes = numpy.zeros(2 * len(self.allocations) + 1, numpy.int64)
        freed = rows[rows["released"] != _NEVER]
        changes[rows["allocated"]], changes[freed["released"]] = rows["size"], -freed["size"]
        return changes.cumsum()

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

    def _step_at(self, time: int) -> int:
        return self.stretches[bisect_right(self.stretches, time, key=lambda s: s.start) - 1].step

    def _when(self, row: int) -> str:
        """An allocation too small to have a line gets that of the last one before it."""
        rows = self.allocations[: row + 1]
        step, lines = self._step_at(rows[-1]["allocated"]), rows["line"][rows["line"] > 0]
        when = f"in step {step}" if step else "before the first step"
        return f"{when}, at {self.lines[lines[-1]]}" if len(lines) else when

    def _row_at(self, time: int) -> int:
        return int(numpy.searchsorted(self.allocations["allocated"], time))

    def moment(self) -> str:
        return self._when(self._row_at(self._time_of_peak)) if self.peak else ""

    def overflow(self, capacity: int) -> str:
        if self.peak <= capacity:
            return ""
        row = self._row_at(time := int((self._total > capacity).argmax()))
        size = int(self.allocations[row]["size"])
        used = amount(int(self._total[time]) - size)
        return f"{self._when(row)}, which asks for {amount(size)} with {used} in use"

    def timeline(self) -> list[list[int]]:
        """Each point is the fullest moment of its span, so the peak is among them."""
        step = self._step_at(self._time_of_peak)
        start = next(each.start for each in self.stretches if each.step == step)
        last = len(self.allocations) + int((self.allocations["released"] != _NEVER).sum())
        end = next((each.start for each in self.stretches if each.step > step), last)
        spans = numpy.array_split(numpy.arange(start, end), _POINTS)
        times = [span[self._total[span].argmax()] for span in spans if len(span)]
        kinds = [self._usage(self.allocations[self._kinds == k])[times] for k in range(len(KINDS))]
        return [list(map(int, point)) for point in zip(*kinds, strict=True)]
