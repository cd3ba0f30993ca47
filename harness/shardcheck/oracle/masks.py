"""Dropout on a part of an activation gets that part of the unsharded run's mask."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from shardcheck.compat import pipelining, tensors
from shardcheck.oracle import shards
from shardcheck.oracle.batches import checksum
from shardcheck.oracle.compare import largest, rounding
from shardcheck.oracle.locating import Place, locate, ordinary
from shardcheck.oracle.randomness import Draw, draw_mask
from shardcheck.oracle.topology import Topology, dimensions_named
from shardcheck.world.journal import caller


@dataclass
class Mask:
    """One call of dropout in the unsharded run."""

    input: torch.Tensor
    kept: torch.Tensor


class Recording(list[Mask]):
    """Draws masks as ever, and keeps them."""

    def __call__(self, input: torch.Tensor, draw: Draw) -> torch.Tensor:
        kept = draw_mask(input, draw)
        if not tensors.in_backward():
            self.append(Mask(ordinary(input.detach()).clone(), kept))
        return kept


class Replay:
    """Knows a call by its input, since a rank may make fewer calls than the reference, or more."""

    def __init__(
        self,
        masks: Recording,
        dtype: torch.dtype,
        seeding: str,
        step_seed: int,
        shares: list[tuple[int, int]],
    ) -> None:
        """`seeding` tells how the program seeded itself before. `shares` is this rank's place
        among its peers, and their number, in each dimension."""
        self._masks, self._dtype, self._shares = masks, dtype, shares
        self._seeding, self._step_seed, self._next = seeding, step_seed, 0
        self._uses: Counter[str] = Counter()
        self.draws: dict[str, list[str]] = {}
        """For each place in a mask: the line, and a digest of what the program would have drawn."""
        self.lost = ""
        """The line of the first call whose input is nowhere in the unsharded run."""

    def __call__(self, input: torch.Tensor, draw: Draw) -> torch.Tensor:
        if isinstance(input, DTensor):  # It keeps its replicas' generators in step by itself.
            placements = [Replicate() if p.is_partial() else p for p in input.placements]
            like = input.redistribute(placements=placements)
            kept = self._kept(shards.local(like), None).to(input.device)
            return DTensor.from_local(
                kept, like.device_mesh, placements, shape=like.shape, stride=like.stride()
            )
        if pipelining.is_inferring_shapes():
            return torch.ones_like(input, dtype=torch.bool)
        own = draw(torch.ones_like(input, dtype=torch.float32)) != 0
        if not input.is_cpu:
            draw_mask(input, draw)  # The reference's did as much to the host's generator.
        return self._kept(input, own).to(input.device)

    def _kept(self, input: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
        part = ordinary(shards.local_shard(input)["values"])
        if not (found := self._find(part)):
            self.lost = self.lost or (caller() if part.numel() else "")
            return torch.ones_like(part, dtype=torch.bool)
        number, place = found
        if not tensors.in_backward():
            self._next = number + 1
            self._uses[key := _key(number, place)] += 1
            if own is not None:
                seeding = self._seeding if torch.initial_seed() == self._step_seed else ""
                self.draws.setdefault(key, [caller(), f"{seeding} {_digest(own.cpu())}"])
        return self._masks[number].kept.take(place.indices)

    def _find(self, part: torch.Tensor) -> tuple[int, Place] | None:
        allowed = 10 * rounding(self._dtype) * largest(part)
        misses = []
        for step in range(len(self._masks)):
            number = (self._next + step) % len(self._masks)
            places = locate(part, self._masks[number].input, allowed, reorders=True)
            if places and places[0].error <= allowed:
                return number, self._choose(
                    number, [p for p in places if p.error == places[0].error]
                )
            misses += [(number, place) for place in places]
        return min(misses, key=lambda miss: miss[1].error, default=None)

    def _choose(self, number: int, equals: list[Place]) -> Place:
        """Blocks of zeros or of ones are alike: take this rank's own, or the next microbatch's."""
        for at, count in self._shares:
            if len(equals) == count:
                return equals[at]
        return min(equals, key=lambda place: self._uses[_key(number, place)])


def _key(number: int, place: Place) -> str:
    return f"{number} {_digest(place.indices)}"


def _digest(tensor: torch.Tensor) -> str:
    return checksum(tensor)[:16]


def differing_masks(topology: Topology, ranks: list[dict[str, Any]]) -> str | None:
    """`ranks` holds each rank's `Replay.draws`."""
    for rank, draws in enumerate(ranks):
        for peer in topology.along(rank, topology.others):
            for key, (line, drawn) in draws.items():
                if key in ranks[peer] and ranks[peer][key][1] != drawn:
                    along = dimensions_named(topology.apart(rank, peer))
                    return (
                        f"the dropout at {line} is on an activation that is replicated along "
                        f"{along}, but rank {rank} and rank {peer} would draw different masks, so "
                        "the replicas disagree from there on. Hint: seed those ranks alike, and "
                        "fork the generator only for dropout on a split activation."
                    )
    return None
