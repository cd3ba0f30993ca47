"""All that a checkpoint should keep, in the unsharded model's terms, and what a load changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.tensors import Expected, distance

Parts = list[list[shards.LocalShard]]
"""Every rank's."""


@dataclass
class Snapshot:
    """The training state of all ranks, whatever their layout."""

    tensors: dict[str, tuple[torch.Size, Parts]] = field(default_factory=dict)
    """What is laid out as a parameter is, by description."""
    values: dict[str, dict[int, Any]] = field(default_factory=dict)
    """The rest, with the value on each rank that has it."""
    left_out: bool = False

    def changes_from(self, saved: "Snapshot") -> Iterator[Difference]:
        """Parameters first, then buffers, then the optimizer."""
        for what in sorted(
            saved.tensors | saved.values,
            key=lambda w: (not w.startswith("the p"), not w.startswith("the b")),
        ):
            yield from self.changes_of(what, saved)

    def changes_of(self, what: str, saved: "Snapshot") -> Iterator[Difference]:
        if what not in self.tensors and what not in self.values:
            yield Difference("lost state", f"{what} was lost")
        elif what in saved.tensors and what in self.tensors:
            yield from _changed_tensor(what, *saved.tensors[what], self.tensors[what][1])
        elif what in saved.values and what in self.values:
            texts = _changed_value(what, saved.values[what], self.values[what])
            yield from (Difference("lost state", text) for text in texts)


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
            "lost state", f"{lost} of the {shape.numel()} elements of {what} were lost"
        )
    # Replicas may have been a rounding apart, and a checkpoint keeps one of them.
    held = (part for part in old if part["bounds"] is not None and part["values"].numel())
    spread = max((distance(shards.take(whole, p["bounds"]), p["values"]) for p in held), default=0)
    for rank, parts in enumerate(after):
        for part in parts:
            dtype = part["values"].dtype
            if problem := Expected(whole.to(dtype), abs(2 * spread), dtype).mismatch(what, part):
                yield _whose(f"on rank {rank}, {problem}", part["values"], before)


def _whose(text: str, values: torch.Tensor, before: Parts) -> Difference:
    for rank, parts in enumerate(before if values.unique().numel() > 1 else ()):
        if any(values.equal(part["values"].to(values.dtype)) for part in parts):
            return Difference("another rank's values", f"{text}\nit holds what was rank {rank}'s")
    return Difference("lost state", text)


def _changed_value(what: str, before: dict[int, Any], after: dict[int, Any]) -> Iterator[str]:
    """Each rank may have its own running statistics, of which a checkpoint keeps one rank's."""
    for rank, value in after.items():
        if not any(_equal(value, old) for old in before.values()):
            old = before.get(rank, next(iter(before.values())))
            if not isinstance(value, torch.Tensor):
                yield f"on rank {rank}, {what} is {value}, and was {old}"
            elif value.shape == old.shape:
                expected = Expected(old, 0.0, old.dtype)
                yield f"on rank {rank}, {expected.mismatch(what, shards.local_shard(value))}"


def _equal(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return bool(a == b)
    return a.shape == b.shape and bool(((a == b.to(a.dtype)) | (a.isnan() & b.isnan())).all())
