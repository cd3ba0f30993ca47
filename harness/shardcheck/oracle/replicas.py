"""Ranks that hold the same element are replicas. What do their values, together, show?"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected
from shardcheck.oracle.topology import Topology, dimensions_named


class Replicas:
    """Every rank's parts of one tensor, each laid over the whole."""

    def __init__(
        self, topology: Topology, expected: Expected, ranks: list[list[shards.LocalShard]]
    ) -> None:
        self._topology, self._expected = topology, expected
        shape, dtype = expected.values.shape, expected.values.dtype
        self._copies = [
            (rank, shards.assemble([part], shape).to(dtype), shards.covered([part], shape))
            for rank, parts in enumerate(ranks)
            for part in parts
        ]

    def disagreement(self) -> list[str]:
        """In words. Empty if they agree."""
        pairs = list(self._differing_pairs())
        if not pairs:
            return []
        nearest = min(len(apart) for apart, _ in pairs)
        pairs = [pair for pair in pairs if len(pair[0]) == nearest]
        along = [n for n in self._topology.sizes if any(n in apart for apart, _ in pairs)]
        where = f"along {dimensions_named(along)}" if along else "within one rank"
        lines = [f"the replicas disagree {where}: {pairs[0][1]}"]
        for name, values in self._reduced(along).items():
            if self._ratio(values) == 1:
                lines.append(f"their {name} is right, so nothing has reduced them")
        return lines[:2]

    def add_up_to_a_multiple(self) -> bool:
        """Whether a reduction or a division could still make them right."""
        return bool(self._ratio(self._reduced(list(self._topology.sizes))["sum"]))

    def _differing_pairs(self) -> Iterator[tuple[list[str], str]]:
        for number, (one, ours, held) in enumerate(self._copies):
            for other, theirs, also_held in self._copies[number + 1 :]:
                gaps = (ours - theirs).abs().nan_to_num().where(held & also_held, 0)
                if gaps.numel() and gaps.max() > 2 * self._expected.allowed:
                    at = torch.unravel_index(gaps.argmax(), gaps.shape)
                    text = (
                        f"at {list(map(int, at))}, rank {one} has {ours[at].item():.7g} "
                        f"and rank {other} has {theirs[at].item():.7g}"
                    )
                    yield self._topology.apart(one, other), text

    def _reduced(self, along: list[str]) -> dict[str, torch.Tensor]:
        """Each element's sum and mean over its first holder's line of the mesh."""
        sums, means = (torch.zeros_like(self._expected.values) for _ in range(2))
        for line in sorted({(*self._topology.along(r, along),) for r, *_ in self._copies})[::-1]:
            own = [(values, held) for rank, values, held in self._copies if rank in line]
            total, count = (torch.stack(column).sum(0) for column in zip(*own, strict=True))
            sums, means = total.where(count > 0, sums), (total / count).where(count > 0, means)
        return {"sum": sums, "mean": means}

    def _ratio(self, values: torch.Tensor) -> float | None:
        expected = replace(self._expected, allowed=2 * self._expected.allowed)
        if (values - expected.values).abs().max() <= expected.allowed:
            return 1
        return expected.ratio(shards.local_shard(values))
