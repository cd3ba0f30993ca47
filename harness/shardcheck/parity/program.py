"""The user's functions and choices, checked once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardcheck.parity.batches import Join, concatenate

Loss = Callable[[Any, Any], torch.Tensor]
Shard = Callable[[Any, DeviceMesh], Any]
Optimizer = Callable[[list[nn.Parameter]], Any]


@dataclass
class Program:
    """The arguments of `check_parity`, validated."""

    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    loss: Loss
    shard: Shard | None
    run: Callable[[Any, Any], object] | None
    optimizer: Optimizer | None
    before_step: Callable[[Any], object] | None
    mesh: Mapping[str, int] | None
    data_parallel: str | Sequence[str] | None
    global_batch: bool | Join
    divide_by: float | Callable[[str], float] | None
    seed: int

    def __post_init__(self) -> None:
        for name in ("batch", "loss", "shard", "run", "optimizer", "before_step"):
            value = getattr(self, name)
            if not (callable(value) or (value is None and name not in ("batch", "loss"))):
                raise TypeError(f"{name} must be a function, not {type(value).__name__}")
        if not (isinstance(self.global_batch, bool) or callable(self.global_batch)):
            raise TypeError(
                "global_batch is True, False, or a function that joins a list of batches"
            )

    @property
    def join(self) -> Join | None:
        if isinstance(self.global_batch, bool):
            return concatenate if self.global_batch else None
        return self.global_batch
