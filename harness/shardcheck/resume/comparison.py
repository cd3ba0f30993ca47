"""The steps of two runs side by side, and what has been found in them."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from shardcheck.oracle.snapshot import Snapshot
from shardcheck.oracle.tensors import distance, largest
from shardcheck.oracle.tolerance import rounding
from shardcheck.protocol.resume import Paused
from shardcheck.resume.record import StepRecord, Tensors

Ranks = dict[int, StepRecord]


@dataclass
class RecordedSteps:
    """The recorded steps of one, from its step `start`, and all its pauses."""

    start: int
    records: list[Ranks]
    pauses: list[dict[int, Paused]]


@dataclass
class ResumeFindings:
    """A fault for each kind of state."""

    faults: list[str] = field(default_factory=list)
    random: str = ""
    notes: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    has_other_weights: bool = False


class StepComparison:
    """Pairs a `resumed` run with the `first`. `old` and `new` are their steps after the save."""

    def __init__(self, first: RecordedSteps, resumed: RecordedSteps) -> None:
        self.first, self.resumed, self.found = first, resumed, ResumeFindings()
        self.steps = list(zip(first.records, resumed.records, strict=False))
        self.old, self.new = self.steps[0]
        self.is_resized = len(self.old) != len(self.new)

    def snapshots(self, old: dict[int, Tensors], new: dict[int, Tensors]) -> list[Snapshot]:
        """Ranks may hold different tensors under one name, as experts and stages do."""
        own = {what for tensors in old.values() for what in tensors if _is_each_ranks(what, old)}
        if own and self.is_resized:
            self.found.not_compared.append(f"what each rank has of its own, such as {min(own)}")
        snapshots = [Snapshot(), Snapshot()]
        for snapshot, ranks in zip(snapshots, (old, new), strict=True):
            for rank, tensors in ranks.items():
                for what, (shape, part) in tensors.items():
                    if not (what in own and self.is_resized):
                        what = f"{what} (rank {rank}'s own)" if what in own else what
                        empty: Any = [[] for _ in ranks]
                        snapshot.tensors.setdefault(what, (shape, empty))[1][rank].append(part)
        return snapshots

    def merged(self, changes: list[str]) -> tuple[set[int], str]:
        """The ranks that a snapshot's changes of one tensor name, and the first change."""
        named = {int(rank) for text in changes for rank in re.findall(r"^on rank (\d+)", text)}
        return named or set(self.new), re.sub(r"^on rank \d+, ", "", changes[0])


def _is_each_ranks(what: str, ranks: dict[int, Tensors]) -> bool:
    held = [own[what] for own in ranks.values() if what in own]
    if len({shape for shape, _ in held}) > 1:
        return True
    first: dict[str, torch.Tensor] = {}
    for part in (part for _, part in held if part["bounds"] is not None and part["values"].numel()):
        other = first.setdefault(str(part["bounds"]), values := part["values"])
        allowed = rounding(values.dtype) * largest(other) if other is not values else None
        if allowed is not None and distance(other, values) > allowed:
            return True
    return False


def are_equal(a: Tensors, b: Tensors) -> bool:
    return a.keys() == b.keys() and all(a[n][1]["values"].equal(b[n][1]["values"]) for n in a)
