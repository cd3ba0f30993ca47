"""The steps of two runs side by side, and what has been found in them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardcheck.oracle import measures
from shardcheck.oracle.findings import Difference, Findings
from shardcheck.oracle.record import Reference
from shardcheck.oracle.snapshot import Part, Snapshot, StateKey
from shardcheck.oracle.tensors import distance, largest
from shardcheck.oracle.tolerance import rounding
from shardcheck.protocol.resume import NextStep
from shardcheck.protocol.wording import name_ranks
from shardcheck.resume.record import StepRecord, Tensors

Ranks = dict[int, StepRecord]


@dataclass
class RecordedSteps:
    """The recorded steps of one run, from its step `start`, and what it said at all its pauses."""

    start: int
    records: list[Ranks]
    pauses: list[dict[int, NextStep]]


@dataclass
class ResumeFindings:
    """A fault for each kind of state."""

    faults: list[Difference] = field(default_factory=list)
    random: Difference | None = None
    """A fault only if the script means to restore it, or the user asks for that."""
    notes: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    has_other_weights: bool = False
    jitter: float = 0.0
    """If not 0, a rerun with this jitter might show that the last fault is only rounding."""


class StepComparison:
    """Pairs a `resumed` run with the `first`. `old` and `new` are their steps after the save."""

    def __init__(self, first: RecordedSteps, resumed: RecordedSteps) -> None:
        self.first, self.resumed, self.found = first, resumed, ResumeFindings()
        self.steps = list(zip(first.records, resumed.records, strict=False))
        self.old, self.new = self.steps[0]
        self.is_resized = len(self.old) != len(self.new)

    def snapshots(self, old: dict[int, Tensors], new: dict[int, Tensors]) -> list[Snapshot]:
        """Ranks may hold different tensors under one name, as experts and stages do."""
        own = _each_ranks_own(old)
        if own and self.is_resized:
            self.found.not_compared.append(f"what each rank has of its own, such as {min(own)}")
        snapshots = [Snapshot(), Snapshot()]
        for snapshot, ranks in zip(snapshots, (old, new), strict=True):
            for rank, tensors in ranks.items():
                for key, (shape, part) in tensors.items():
                    if not (key in own and self.is_resized):
                        empty: Any = [[] for _ in ranks]
                        key = key._replace(owner=rank) if key in own else key
                        snapshot.tensors.setdefault(key, (shape, empty))[1][rank].append(part)
        return snapshots

    def on_its_ranks(self, changes: list[Difference]) -> tuple[set[int], str]:
        """The ranks that have these changes of one tensor, and the first change in words."""
        ranks = {each.rank for each in changes if each.rank is not None} or set(self.new)
        return ranks, f"on {name_ranks(ranks)}, {changes[0].text}"

    def findings(self) -> Iterator[Findings]:
        """The oracle's, with the first run as the reference."""
        for step, (old, new) in enumerate(self.steps, self.first.start):
            parameters = {rank: parameters_of(record) for rank, record in old.items()}
            own = {key.name for key in _each_ranks_own(parameters)} if self.is_resized else set()
            scales = {name: 0.0 for record in old.values() for name in record.gradients}
            for name, [part] in (each for r in old.values() for each in r.gradients.items()):
                size = 0.0 if part["values"] is None else largest(part["values"])
                scales[name] = max(scales[name], size)
            for rank, record in new.items():
                reference = Reference([*old.values()] if self.is_resized else [old[rank]], scales)
                judged = _to_judge(record, reference.own, own)  # type: ignore[arg-type]
                yield measures.findings_of(reference, judged, rank, len(new), step)


def parameters_of(record: StepRecord) -> Tensors:
    start = record.start.items()
    return {StateKey(Part.PARAMETER, name): (record.shapes[name], part) for name, [part] in start}


def _to_judge(record: StepRecord, first: StepRecord, left_out: set[str]) -> StepRecord:
    """Returns the part of a resumed step's record that is judged.

    Of the buffers, that is only a cache that was made anew, as others may be another rank's.
    """

    def is_new(name: str) -> bool:
        ours, theirs = (each.values.get(StateKey(Part.BUFFER, name)) for each in (record, first))
        is_alike = name in first.buffers and first.buffers[name].shape == record.buffers[name].shape
        return is_alike and theirs is not None and (ours is None or ours.shape != theirs.shape)

    moments = {
        moment: {name: p for name, p in getattr(record, moment).items() if name not in left_out}
        for moment in ("start", "gradients", "updated")
    }
    buffers = {name: each for name, each in record.buffers.items() if is_new(name)}
    return replace(record, buffers=buffers, **moments)  # type: ignore[arg-type]


def _each_ranks_own(ranks: dict[int, Tensors]) -> set[StateKey]:
    return {key for key in {k for own in ranks.values() for k in own} if _differs(key, ranks)}


def _differs(key: StateKey, ranks: dict[int, Tensors]) -> bool:
    held = [own[key] for own in ranks.values() if key in own]
    if len({shape for shape, _ in held}) > 1:
        return True
    first: dict[str, torch.Tensor] = {}
    for part in (part for _, part in held if part["bounds"] is not None and part["values"].numel()):
        other = first.setdefault(str(part["bounds"]), values := part["values"])
        if other is not values and distance(other, values) > rounding(values.dtype) * largest(
            other
        ):
            return True
    return False
