"""What a distributed test is handed."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardcheck.backend.interface import Backend
from shardcheck.compat.default_group import alone, as_default
from shardcheck.world.exchange import Exchange


@dataclass(frozen=True, eq=False)
class World:
    """This rank's view of the ranks that run a test."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    backend: Backend
    _exchange: Exchange = field(repr=False)

    @property
    def group(self) -> dist.ProcessGroup:
        """The default process group."""
        if dist.group.WORLD is None:
            raise RuntimeError(
                "there is no default process group: it was not started, or destroyed"
            )
        return dist.group.WORLD

    def mesh(self, **dimensions: int) -> DeviceMesh:
        """A mesh of all ranks with the named dimensions, in order. One size may be -1.

        With no argument it has one dimension, `shard`. Every rank must make the same call.
        """
        sizes = mesh_sizes(dimensions, self.size)
        return init_device_mesh(self.device.type, (*sizes.values(),), mesh_dim_names=tuple(sizes))

    @contextmanager
    def narrowed(self, size: int) -> Iterator["World | None"]:
        """Make the first `size` ranks the default group. The others get None, and wait at the end.

        Every rank must make the same call.
        """
        if type(size) is not int or not 1 <= size <= self.size:
            raise ValueError(
                f"narrowed() takes a number of ranks from 1 to {self.size}, not {size!r}"
            )
        group, exchange = dist.new_group(list(range(size))), self._exchange.narrowed(size)
        if self.rank < size:
            with as_default(group), mock.patch.dict(os.environ, WORLD_SIZE=str(size)):
                yield replace(self, size=size, _exchange=exchange)
        else:
            yield None
        self.exchange(None)  # What follows may read the files that the block wrote.

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank: tensors and JSON values, in lists and dicts.

        It travels through the host, not through the collective library under test.
        """
        return self._exchange(value)


def mesh_sizes(dimensions: Mapping[str, int], ranks: int) -> dict[str, int]:
    """The size of each dimension, with -1 worked out."""
    dimensions = dimensions or {"shard": -1}
    sizes = list(dimensions.values())
    asked = f"mesh({', '.join(f'{name}={size!r}' for name, size in dimensions.items())})"
    if sizes.count(-1) > 1 or any(type(n) is not int or n == 0 or n < -1 for n in sizes):
        raise ValueError(f"{asked}: sizes must be positive whole numbers, and one may be -1")
    fixed = abs(math.prod(sizes))
    if ranks % fixed or (-1 not in sizes and fixed != ranks):
        marker = f"multiple_of={fixed}" if -1 in sizes else f"size={fixed}"
        raise ValueError(
            f"{asked} does not fit a world of {ranks} ranks; "
            f"mark the test @pytest.mark.world({marker})"
        )
    return {name: ranks // fixed if size == -1 else size for name, size in dimensions.items()}


@contextmanager
def as_one_process(world: World) -> Iterator[dict[int, int]]:
    """Runs the user's code on an unsharded copy, as if in one process.

    It yields what `alone` does.
    """
    with alone(world.device) as reduced:
        place = {"rank": world.rank, "size": world.size}
        vars(world).update(rank=0, size=1)
        try:
            yield reduced
        finally:
            vars(world).update(place)
