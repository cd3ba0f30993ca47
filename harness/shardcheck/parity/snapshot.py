"""All that a checkpoint should keep, in the unsharded model's terms, whatever the layout."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.tensors import Expected, distance
from shardcheck.parity.optimizers import Optimizers
from shardcheck.parity.parallel_model import ParallelModel

Parts = list[list[shards.LocalShard]]
"""Every rank's."""


class Snapshot:
    """The same on every rank."""

    def __init__(self, parallel: ParallelModel, optimizers: Optimizers) -> None:
        self._layout = layout = parallel.layout
        self.tensors: dict[str, tuple[torch.Size, Parts]] = {}
        """What is laid out as a parameter is, by description."""
        self.values: dict[str, dict[int, Any]] = {}
        """The rest, with the value on each rank that has it."""
        self.left_out = False
        states = {owner: optimizers.state(owner) for owner in layout.owners()}
        ours = {"keys": list({k for o, s in states.items() for k in s if _is_like(s[k], o)})}
        ranks = parallel.subject.world.exchange(
            ours | {"values": dict(self._own_values(parallel, optimizers, states))}
        )

        self._gather("the parameter {}", torch.detach)
        for key in sorted({key for rank in ranks for key in rank["keys"]}):
            self._gather(f"the optimizer's {key} of {{}}", partial(_state_like, states, key))
        for number, rank in enumerate(ranks):
            for what, value in rank["values"].items():
                self.values.setdefault(what, {})[number] = value

    def _gather(self, what: str, read: Any) -> None:
        for name, ranks in self._layout.gather(partial(self._layout.own, read=read)):
            if any(ranks):
                self.tensors[what.format(name)] = self._layout.shapes[name], ranks

    def _own_values(
        self,
        parallel: ParallelModel,
        optimizers: Optimizers,
        states: dict[torch.Tensor, dict[str, Any]],
    ) -> Iterator[tuple[str, Any]]:
        for name, buffer in parallel.buffers().items():
            yield f"the buffer {name}", buffer
        settings = optimizers.settings()
        for name, [piece, *_] in self._layout.pieces.items():
            for key, value in states[piece.owner].items():
                if _is_number(value) and not _is_like(value, piece.owner):
                    yield f"the optimizer's {key} of {name}", float(value)
                elif value is not None and not _is_like(value, piece.owner):
                    self.left_out = True
            for key, value in settings.get(piece.owner, {}).items():
                if key != "optimizer":
                    yield f"the optimizer's setting {key} of {name}", value
        for scheduler in optimizers.schedulers:
            if hasattr(scheduler, "last_epoch"):
                what = f"the scheduler's count of steps in {type(scheduler).__name__}"
                yield what, scheduler.last_epoch

    def changes_from(self, saved: "Snapshot") -> Iterator[Difference]:
        """Parameters first, then buffers, then the optimizer."""
        for what in sorted(
            saved.tensors | saved.values,
            key=lambda w: (not w.startswith("the p"), not w.startswith("the b")),
        ):
            if what not in self.tensors and what not in self.values:
                yield Difference("lost state", f"{what} was lost")
            elif what in saved.tensors and what in self.tensors:
                yield from _changed_tensor(what, *saved.tensors[what], self.tensors[what][1])
            elif what in saved.values and what in self.values:
                texts = _changed_value(what, saved.values[what], self.values[what])
                yield from (Difference("lost state", text) for text in texts)


def _is_like(value: Any, owner: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == owner.shape


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim)


def _state_like(states: dict[torch.Tensor, dict[str, Any]], key: str, owner: torch.Tensor) -> Any:
    value = states[owner].get(key)
    return value if _is_like(value, owner) else None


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
            if problem := Expected(whole.to(dtype), 2 * spread, dtype).mismatch(what, part):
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
