"""What a distributed test is handed."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardcheck.backend.interface import Backend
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
        dimensions = dimensions or {"shard": -1}
        sizes = list(dimensions.values())
        asked = f"mesh({', '.join(f'{name}={size!r}' for name, size in dimensions.items())})"
        if sizes.count(-1) > 1 or any(type(n) is not int or n == 0 or n < -1 for n in sizes):
            raise ValueError(f"{asked}: sizes must be positive whole numbers, and one may be -1")
        fixed = abs(math.prod(sizes))
        if self.size % fixed or (-1 not in sizes and fixed != self.size):
            marker = f"multiple_of={fixed}" if -1 in sizes else f"size={fixed}"
            raise ValueError(
                f"{asked} does not fit a world of {self.size} ranks; "
                f"mark the test @pytest.mark.world({marker})"
            )
        shape = tuple(self.size // fixed if size == -1 else size for size in sizes)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=tuple(dimensions))

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank: tensors and JSON values, in lists and dicts.

        It travels through the host, not through the collective library under test.
        """
        return self._exchange(value)
