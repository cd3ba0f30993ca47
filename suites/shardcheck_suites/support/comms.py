"""Custom collectives for `set_custom_all_gather` and `set_custom_reduce_scatter`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardcheck_suites.support import releases
from shardcheck_suites.support.training import units


class Comm:
    """Does what FSDP2's own does, after calling `before` with the buffers."""

    def __init__(self, collective: Callable[..., Any], before: Callable[..., object]) -> None:
        self._collective, self._before = collective, before

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> Any:
        self._before(output_tensor, input_tensor)
        return self._collective(output_tensor, input_tensor, **options)


def before_all_gather(model: Any, action: Callable[..., object]) -> None:
    for unit in units(model):
        unit.set_custom_all_gather(Comm(releases.all_gather, action))


def before_reduce_scatter(model: Any, action: Callable[..., object]) -> None:
    for unit in units(model):
        unit.set_custom_reduce_scatter(Comm(releases.reduce_scatter, action))
