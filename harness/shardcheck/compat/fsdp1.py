"""FSDP1's flat parameters. Its public way to say what one holds is to gather it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

FLAT_NAME = "_flat_param"


class Span(NamedTuple):
    """A run of an original parameter's flat elements, and where a shard has them."""

    shape: torch.Size
    start: int
    length: int
    offset: int | None
    """Where the parameter starts in the shard. None if the shard holds nothing else."""


def spans(wrapper: Any) -> Iterator[tuple[nn.Module, str, nn.Parameter, Span]]:
    """Yields each original parameter's module and attribute, trained tensor and span."""
    if (flat := wrapper._flat_param) is None:
        return
    views = flat._params or [flat] * len(flat._shapes)
    entries = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, views, strict=True)
    for info, shape, part, tensor in entries:
        offset = part.offset_in_shard or 0 if tensor is flat else None
        span = Span(shape, part.intra_param_start_idx or 0, part.numel_in_shard or 0, offset)
        yield info.module, info.param_name, tensor, span


def ranks(wrapper: Any) -> tuple[list[int], list[int]]:
    """Returns the ranks that hold the same shard as this one, and those that it averages with."""
    own = dist.get_process_group_ranks(wrapper.process_group)
    if across := getattr(wrapper, "_inter_node_pg", None):
        replicas = dist.get_process_group_ranks(across)
        return replicas, sorted({*own, *replicas})
    is_whole = wrapper.sharding_strategy == ShardingStrategy.NO_SHARD
    return own if is_whole else [dist.get_rank()], own
