"""What a reference leaves on disk of each step, and how another run reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.batches import checksum

Moment = Literal["start", "gradients", "updated"]


@dataclass
class Record:
    """One rank's, in plain containers that `torch.load` opens without running code."""

    shapes: dict[str, list[int]] = field(default_factory=dict)
    start: dict[str, shards.LocalShard] = field(default_factory=dict)
    gradients: dict[str, shards.LocalShard] = field(default_factory=dict)
    updated: dict[str, shards.LocalShard] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    inputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    outputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """Of each module, in the order that they first returned."""
    masks: list[list[torch.Tensor]] = field(default_factory=list)
    norms: list[list[float]] = field(default_factory=list)
    """For each clipping, the norm and its limit."""
    draws: dict[str, int] = field(default_factory=dict)
    shuffles: list[str] = field(default_factory=list)
    dtype: str = "float32"

    def save(self, folder: str, step: int, rank: int) -> None:
        torch.save(vars(self), Path(folder, f"{step}-{rank:05}.pt"))


class Reference:
    """All of its ranks' records of one step."""

    def __init__(self, folder: str, step: int, rank: int) -> None:
        paths = sorted(Path(folder).glob(f"{step}-*.pt"))
        ranks = [Record(**torch.load(path, mmap=True, weights_only=True)) for path in paths]
        # Where ranks hold different plain tensors of one name, this rank's counterpart counts.
        first = rank % (len(ranks) or 1)
        self._in_order = ranks
        self.ranks = ranks[first:] + ranks[:first]
        self.own = self.ranks[0] if ranks else Record()
        self.shapes = {n: torch.Size(s) for record in ranks for n, s in record.shapes.items()}

    def has(self, moment: Moment, name: str) -> bool:
        return any(name in getattr(record, moment) for record in self.ranks)

    def whole(self, moment: Moment, name: str) -> torch.Tensor | None:
        shape = self.shapes[name]
        holders = (r for r in self.ranks if r.shapes.get(name) == list(shape))
        parts = [getattr(r, moment)[name] for r in holders if name in getattr(r, moment)]
        if parts and parts[0]["values"].shape == shape:
            return parts[0]["values"]
        return shards.assemble(parts, shape) if parts else None

    def settings(self, name: str) -> dict[str, Any]:
        return next((r.settings[name] for r in self.ranks if name in r.settings), {})

    def calls(self, side: Literal["inputs", "outputs"], name: str) -> Iterator[torch.Tensor]:
        """Ranks that had the same, as under tensor parallelism, count once."""
        ranks = [getattr(record, side).get(name, []) for record in self._in_order]
        if len(ranks) > 1:
            ranks = list({checksum(*calls): calls for calls in ranks}.values())
        return (tensor for calls in ranks for tensor in calls)
