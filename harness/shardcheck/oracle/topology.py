"""The mesh of a check: which ranks share a batch, and what a number may have to do with it."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

from shardcheck.oracle.kinds import Fact
from shardcheck.protocol.wording import dimensions_named, unknown
from shardcheck.world import mesh_sizes


class Topology:
    """Ranks with one index along the data-parallel dimensions are peers, and get one batch."""

    def __init__(
        self, ranks: int, mesh: Mapping[str, int] | None, data_parallel: str | Sequence[str] | None
    ) -> None:
        if not isinstance(mesh, Mapping | None):
            raise TypeError(f'mesh must be a dict such as {{"dp": -1, "tp": 2}}, not {mesh!r}')
        self.sizes = mesh_sizes(mesh or {}, ranks)
        names = [data_parallel] if isinstance(data_parallel, str) else data_parallel
        if not isinstance(names, Sequence | None):
            raise TypeError(
                f"data_parallel is a name, a tuple of names, or (); it is not {names!r}"
            )
        for name in names or ():
            if name not in self.sizes:
                raise ValueError(f"data_parallel: {unknown('mesh dimension', name, self.sizes)}")
        self.data_parallel = tuple(name for name in self.sizes if names is None or name in names)
        self.others = tuple(
            n for n in self.sizes if n not in self.data_parallel and self.sizes[n] > 1
        )
        """The dimensions along which peers lie."""
        self.places = [
            dict(zip(self.sizes, place, strict=True))
            for place in product(*map(range, self.sizes.values()))
        ]
        self.leaders = self.along(0, self.data_parallel)
        """For each data-parallel index, the first of its ranks."""

    def index(self, rank: int) -> int:
        return self.along(rank, self.data_parallel).index(rank)

    def along(self, rank: int, dimensions: Sequence[str]) -> list[int]:
        """The ranks that differ from this one in no other dimension."""
        fixed = {name: at for name, at in self.places[rank].items() if name not in dimensions}
        return [other for other, place in enumerate(self.places) if fixed.items() <= place.items()]

    def apart(self, one: int, other: int) -> list[str]:
        return [name for name in self.sizes if self.places[one][name] != self.places[other][name]]

    def facts(self, rank: int) -> dict[Fact, Any]:
        """Returns the facts about a rank's place in the mesh, which a difference's text needs."""
        wide = [name for name, size in self.sizes.items() if size > 1]
        lines = (names for n in range(len(wide)) for names in combinations(wide, n + 1))
        sizes = {
            f"the size of {dimensions_named(names)}": math.prod(self.sizes[n] for n in names)
            for names in lines
        }
        return {Fact.PLACE: self.places[rank], Fact.SIZES: sizes}
