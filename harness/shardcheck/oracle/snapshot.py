"""All that a checkpoint should keep, in the unsharded model's terms, and what a load changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.tensors import Expected, distance

Parts = list[list[shards.LocalShard]]
"""Every rank's."""


class Part(Enum):
    """The kinds of state, in the order of a report, each with the form of its name."""

    PARAMETER = "the parameter {name}"
    BUFFER = "the buffer {name}"
    OPTIMIZER = "the optimizer's {key} of {name}"
    SETTING = "the optimizer's setting {key} of {name}"
    SCHEDULER = "the scheduler's {key} in {name}"
    SCALER = "{name}"
    COPY = "{name} in {key}"

    def __lt__(self, other: "Part") -> bool:
        return list(Part).index(self) < list(Part).index(other)


class StateKey(NamedTuple):
    """One piece of training state."""

    part: Part
    name: str
    key: str = ""
    owner: int = -1
    """The rank, where each has its own under this name."""

    def __str__(self) -> str:
        text = self.part.value.format(name=self.name, key=self.key)
        return text if self.owner < 0 else f"{text} (rank {self.owner}'s own)"


@dataclass
class Snapshot:
    """The training state of all ranks, whatever their layout."""

    tensors: dict[StateKey, tuple[torch.Size, Parts]] = field(default_factory=dict)
    """What is laid out as a parameter is."""
    values: dict[StateKey, dict[int, Any]] = field(default_factory=dict)
    """The rest, with the value on each rank that has it."""
    caches: set[str] = field(default_factory=set)
    """The buffers that no state dict holds. One that is missing or has grown is made again."""
    left_out: bool = False

    def changes_from(self, saved: "Snapshot") -> Iterator[Difference]:
        for key in sorted(saved.tensors | saved.values, key=lambda key: key.part):
            yield from self.changes_of(key, saved)

    def changes_of(self, key: StateKey, saved: "Snapshot") -> Iterator[Difference]:
        is_a_cache = key.part == Part.BUFFER and key.name in saved.caches
        if key not in self.tensors and key not in self.values:
            yield from [] if is_a_cache else [Difference(Kind.LOST_STATE, f"{key} was lost")]
        elif key in saved.tensors and key in self.tensors:
            yield from _changed_tensor(str(key), *saved.tensors[key], self.tensors[key][1])
        elif key in saved.values and key in self.values:
            yield from _changed_value(str(key), saved.values[key], self.values[key], is_a_cache)


def is_like(value: Any, owner: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == owner.shape


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim)


def _changed_tensor(
    what: str, shape: torch.Size, before: Parts, after: Parts
) -> Iterator[Difference]:
    old, new = ([part for rank in ranks for part in rank] for ranks in (before, after))
    whole, was_held = shards.assemble(old, shape), shards.covered(old, shape)
    if lost := int((was_held & ~shards.covered(new, shape)).sum()):
        yield Difference(
            Kind.LOST_STATE, f"{lost} of the {shape.numel()} elements of {what} were lost"
        )
    # Replicas may have been a rounding apart, and a checkpoint keeps one of them.
    held = (part for part in old if part["bounds"] is not None and part["values"].numel())
    spread = max((distance(shards.take(whole, p["bounds"]), p["values"]) for p in held), default=0)
    for rank, parts in enumerate(after):
        for part in parts:
            dtype = part["values"].dtype
            if problem := Expected(whole.to(dtype), abs(2 * spread), dtype).mismatch(what, part):
                yield _whose(problem, rank, part["values"], before)


def _whose(text: str, rank: int, values: torch.Tensor, before: Parts) -> Difference:
    for other, parts in enumerate(before if values.unique().numel() > 1 else ()):
        if any(values.equal(part["values"].to(values.dtype)) for part in parts):
            text = f"{text}\nit holds what was rank {other}'s"
            return Difference(Kind.ANOTHER_RANKS_VALUES, text, rank)
    return Difference(Kind.LOST_STATE, text, rank)


def _changed_value(
    what: str, before: dict[int, Any], after: dict[int, Any], may_grow: bool
) -> Iterator[Difference]:
    """Yields a difference if a rank has a value that no rank had before.

    Each rank may have its own running statistics, of which a checkpoint keeps one rank's.
    """
    for rank, value in after.items():
        if any(_equal(value, old) for old in before.values()):
            continue
        old = before.get(rank, next(iter(before.values())))
        if not isinstance(value, torch.Tensor):
            text: str | None = f"{what} is {value}, and was {old}"
        elif value.shape == old.shape:
            text = Expected(old, 0.0, old.dtype).mismatch(what, shards.local_shard(value))
        else:  # On other ranks, a part of a buffer rightly has another shape.
            is_lost = not may_grow and len(before) == len(after)
            text = (
                f"{what} has the shape {tuple(value.shape)}, and had {tuple(old.shape)}" * is_lost
            )
        if text:
            yield Difference(Kind.LOST_STATE, text, rank)


def _equal(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return bool(a == b)
    return a.shape == b.shape and bool(((a == b.to(a.dtype)) | (a.isnan() & b.isnan())).all())
