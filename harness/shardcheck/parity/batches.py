"""Each step's batch: the one that a rank trains on, and the one that its reference does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.randomness import seed_host
from shardcheck.oracle.tensors import checksum
from shardcheck.oracle.topology import Topology
from shardcheck.protocol.wording import dimensions_named

Join = Callable[[list[Any]], Any]


@dataclass
class Batch:
    """What one rank and its reference are given in one step."""

    own: Any
    seed: int
    whole: Any
    """The same, or with `global_batch` every index's batch, joined."""
    whole_seed: int
    checksums: dict[str, str]
    """The checksum of the batch that this rank drew for each data-parallel index."""


class Batches:
    """Calls the user's function under a seed of the index and the step."""

    def __init__(
        self,
        batch: Callable[[int], Any],
        join: Join | None,
        topology: Topology,
        rank: int,
        seed: int,
    ) -> None:
        self._batch, self._join, self._topology, self._base = batch, join, topology, seed
        self._index = topology.index(rank)

    def draw(self, step: int) -> Batch:
        drawn = {}
        for index in range(len(self._topology.leaders)) if self._join else [self._index]:
            seed_host(self._seed(step, index, 0))
            drawn[index] = self._batch(index)
        own, seed = drawn[self._index], self._seed(step, self._index, 1)
        is_shared = self._join or self._topology.others
        checksums = {str(i): checksum(*tensors_in(b)) for i, b in drawn.items() if is_shared}
        if not self._join:
            return Batch(own, seed, own, seed, checksums)
        return Batch(own, seed, self._join(list(drawn.values())), self._seed(step, 0, 1), checksums)

    def require_alike(self, ranks: list[dict[str, str]]) -> None:
        """`ranks` holds each rank's `checksums`."""
        for rank, checksums in enumerate(ranks):
            for index, found in checksums.items():
                if found != ranks[first := self._topology.leaders[int(index)]][index]:
                    apart = dimensions_named(self._topology.apart(first, rank))
                    raise ValueError(
                        f"batch({index}) gave different data to rank {first} and rank {rank}, "
                        f"along {apart}. It must depend on its argument and torch's seed alone; "
                        "cut out a rank's share in `run`."
                    )

    def _seed(self, step: int, index: int, purpose: int) -> int:
        return ((self._base * 1009 + step) * 100_003 + index) * 2 + purpose


def copy_batch(batch: Any, device: torch.device | str, floats: torch.dtype | None = None) -> Any:
    """Copies a batch for one pass, which may change it."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    return map_tensors(place, batch)


def concatenate(batches: list[Any]) -> Any:
    """Along dimension 0. What is no tensor must be the same in all."""
    outlines = [repr(map_tensors(_outline, batch)) for batch in batches]
    for index, outline in enumerate(outlines):
        if outline != outlines[0]:
            raise _cannot_join(f"batch(0) is {outlines[0]:.200}, and batch({index}) {outline:.200}")
    columns = zip(*map(tensors_in, batches), strict=True)

    def join(first: torch.Tensor) -> torch.Tensor:
        column = next(columns)
        if first.ndim:
            return torch.cat(column).detach().requires_grad_(first.requires_grad)
        if not all(map(first.equal, column)):
            raise _cannot_join("a tensor with no dimension differs between them")
        return first

    return map_tensors(join, batches[0])


def _outline(tensor: torch.Tensor) -> Any:
    sizes = ["any", *map(str, tensor.shape[1:])][: tensor.ndim]
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"


def _cannot_join(why: str) -> ValueError:
    return ValueError(
        f"global_batch=True cannot join the batches along dimension 0: {why}. "
        "Pad them alike, or give global_batch a function that joins a list of batches."
    )
