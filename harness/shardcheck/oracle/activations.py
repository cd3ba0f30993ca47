"""Finds the first activation that differs, where a rank may have only a share of each.

Many differ by right: a partial sum, or the tokens that an expert got from other ranks. So these
comparisons only explain a failure, and a difference counts only if it lasts.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from shardcheck.oracle import shards, tolerance
from shardcheck.oracle.compare import Expected, distance
from shardcheck.oracle.expectations import Expectations
from shardcheck.oracle.locating import Place, locate, ordinary
from shardcheck.oracle.passes import Pass, Spot
from shardcheck.oracle.topology import Topology, dimensions_named
from shardcheck.world import World


class Difference(NamedTuple):
    """An activation that is wrong on one rank."""

    order: int
    """Its place in the unsharded model's forward."""
    rank: int
    text: str


class _Fit(NamedTuple):
    """The best place for a part, in any call of its module."""

    expected: Expected
    place: Place

    @property
    def is_right(self) -> bool:
        return self.place.error <= self.expected.allowed * tolerance.current().factor


class Activations:
    """One rank's, of one step."""

    def __init__(
        self, world: World, topology: Topology, expectations: Expectations, seen: Pass
    ) -> None:
        self._world, self._topology, self._expectations = world, topology, expectations
        self._seen, self._settled = seen, set[Spot]()
        self._order = {spot: n for n, spot in enumerate(expectations.step.exact.activations)}
        self._calls: dict[tuple[object, ...], list[Spot]] = {}
        for spot in self._order:
            self._calls.setdefault(spot[:3], []).append(spot)

    def wrong_whole(self) -> Difference | None:
        """For a pass that mirrors the reference's: the first that is whole and wrong."""
        for spot, tensor in self._seen.activations.items():
            found = spot not in self._seen.distributed and self._expectations.activation(spot)
            if found and found[1].shape == tensor.shape:
                part = shards.local_shard(shards.local_shard(tensor)["values"].where(found[1], 0))
                if problem := found[0].mismatch(str(spot), part):
                    return Difference(self._order[spot], self._world.rank, problem)
                self._settled.add(spot)
        return None

    @cached_property
    def unplaced(self) -> dict[Spot, _Fit | None]:
        """Those that are no part of the reference's, each with where it comes nearest."""
        spots = (spot for spot in self._seen.activations if spot not in self._settled)
        fits = {spot: self._fit(spot, part) for spot in spots if (part := self._part(spot)).numel()}
        return {spot: fit for spot, fit in fits.items() if not (fit and fit.is_right)}

    def _part(self, spot: Spot) -> torch.Tensor:
        return ordinary(shards.local_shard(self._seen.activations[spot])["values"])

    def _fit(self, spot: Spot, part: torch.Tensor) -> _Fit | None:
        misses = []
        for call in sorted(self._calls.get(spot[:3], ()), key=spot.__ne__):
            if found := self._expectations.activation(call):
                expected = found[0]
                for place in locate(
                    part, expected.values.double(), expected.allowed, reorders=False
                ):
                    if (fit := _Fit(expected, place)).is_right:
                        return fit
                    misses.append(fit)
        return min(misses, key=lambda fit: fit.place.error, default=None)

    def first_difference(self) -> Difference | None:
        """Over all ranks, which must all ask."""
        partial = dict(self._partial_sums())
        wrong = {spot: fit for spot, fit in self.unplaced.items() if fit and spot not in partial}
        ours = None
        if lasting := self._lasting(wrong):
            first = min(lasting, key=self._place_in_forward)
            expected, place = wrong[first]
            part = {"bounds": place.indices, "values": self._part(first)}
            lines = [expected.mismatch(str(first), part) or ""]
            spots = list(self._seen.activations)
            if (before := spots[max(spots.index(first) - 1, 0)]) in partial:
                lines.append(
                    f"just before it, {before} is only this rank's term of a sum along "
                    f"{dimensions_named([partial[before]])}. Hint: all-reduce it."
                )
            lines += self._fused_projections(first, before, wrong[first])
            ours = [self._place_in_forward(first), self._world.rank, "\n".join(lines)]
        return min(
            (Difference(*found) for found in self._world.exchange(ours) if found), default=None
        )

    def _fused_projections(self, first: Spot, before: Spot, fit: _Fit) -> Iterator[str]:
        """The two ways in which the parts of one, such as gate and up, get mixed."""
        part, earlier = self._part(first), self._part(before)
        ours, theirs = (x.flatten().sort().values for x in (part, fit.expected.values.double()))
        if ours.shape == theirs.shape and distance(ours, theirs) <= fit.expected.allowed:
            yield (
                "it has the right values in another order. Hint: check how the ranks' shares are "
                "joined; a fused projection is joined part by part."
            )
        elif before.side == "output" and before not in self.unplaced and part.ndim and earlier.ndim:
            whole = self._expectations.step.exact.activations.get(before, earlier)
            parts = earlier.size(-1) / part.size(-1)
            if parts in (2, 3) and earlier.size(-1) < whole.size(-1):
                yield (
                    f"just before it, {before} is right, is split by columns, and is {parts:g} "
                    "times as wide. Hint: a fused projection must be split part by part, so that "
                    "each rank has its share of each."
                )

    def _place_in_forward(self, spot: Spot) -> int:
        return self._order[spot if spot in self._order else self._calls[spot[:3]][0]]

    def _partial_sums(self) -> Iterator[tuple[Spot, str]]:
        """Those that add up to the reference's along some dimension."""
        ranks = self._world.exchange({str(spot): self._part(spot) for spot in self.unplaced})
        for spot in self.unplaced:
            for dimension in self._topology.others:
                line = self._topology.along(self._world.rank, [dimension])
                terms = [ranks[rank].get(str(spot)) for rank in line]
                if len({getattr(term, "shape", None) for term in terms}) == 1:
                    fit = self._fit(spot, torch.stack(terms).sum(0))
                    if fit and fit.is_right:
                        yield spot, dimension

    def _lasting(self, wrong: dict[Spot, _Fit]) -> list[Spot]:
        """None lasts if the forward ends rightly, nor one inside a module whose output is right."""
        known = [s for s in self._seen.activations if s in wrong or s not in self.unplaced]
        known = [spot for spot in known if spot[:3] in self._calls]
        end = max(known, key=self._place_in_forward, default=None)
        if not any(spot.module == end.module and spot.side == end.side for spot in wrong if end):
            return []
        spoilt = {(spot.module, spot.call) for spot in wrong if spot.side == "output"}
        returns_rightly: dict[str, bool] = {}
        lasting = []
        for spot in reversed(known):
            if spot.side == "output":
                returns_rightly[spot.module] = (spot.module, spot.call) not in spoilt
            if spot in wrong and not any(map(returns_rightly.get, _enclosing(spot.module))):
                lasting.append(spot)
        return lasting[::-1]


def _enclosing(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]
