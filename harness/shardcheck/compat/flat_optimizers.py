"""The float32 copies, whole or in flat partitions, that DeepSpeed's and Megatron's optimizers step.

Neither has a public way to say which elements of which parameter those hold.
"""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardcheck.compat.fsdp1 import Span

_MEGATRON = "megatron.core.optimizer.distrib_optimizer"


class Master(NamedTuple):
    """The float32 copy of a parameter that an optimizer steps in its place."""

    tensor: torch.Tensor | None
    """None if this rank steps no element of it."""
    span: Span
    working: torch.Tensor
    """What forward computes with: the parameter, or under ZeRO-3 this rank's part."""
    ranks: list[int]
    """Those that are data-parallel."""


def masters(parameters: Iterable[Any]) -> dict[torch.Tensor, Master]:
    found = dict(_of_megatron()) if _MEGATRON in sys.modules else {}
    for each in parameters:
        if zero := getattr(each, "_z3_optimizer", None):
            found |= {each: _of_stage_3(each, zero)} if each.requires_grad else {}
        elif hasattr(each, "_hp_mapping"):
            found[each] = _of_stage_2(each)
        elif each not in found and (main := getattr(each, "main_param", None)) is not None:
            found[each] = Master(main, Span(each.shape, 0, each.numel(), None), each, [])
    return found


def _of_stage_2(parameter: Any) -> Master:
    ranks = dist.get_process_group_ranks(parameter._dp_group)
    if (mapping := parameter._hp_mapping) is None:
        return Master(None, Span(parameter.shape, 0, 0, 0), parameter, ranks)
    own, flat = mapping.lp_fragment_address, mapping.hp_fragment_address
    span = Span(parameter.shape, own.start, own.numel, flat.start)
    return Master(mapping.hp_fragment._base, span, parameter, ranks)


def _of_stage_3(parameter: Any, zero: Any) -> Master:
    group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
    start = dist.get_rank(zero.dp_process_group) * size
    span = Span(parameter.ds_shape, start, max(min(size, parameter.ds_numel - start), 0), offset)
    ranks = dist.get_process_group_ranks(zero.dp_process_group)
    return Master(zero.fp32_partitioned_groups_flat[group], span, parameter.ds_tensor, ranks)


def _of_megatron() -> Iterator[tuple[torch.Tensor, Master]]:
    kind = sys.modules[_MEGATRON].DistributedOptimizer
    for owner in (each for each in gc.get_objects() if type(each) is kind):
        ranks = dist.get_process_group_ranks(owner.data_parallel_group)
        for each in (p for buffer in owner.buffers for p in buffer.params):
            yield each, Master(None, Span(each.shape, 0, 0, None), each, ranks)
        groups = owner.model_float16_groups + owner.model_fp32_groups
        shards = owner.shard_fp32_from_float16_groups + owner.shard_fp32_groups
        for group, own in zip(groups, shards, strict=True):
            for each, shard in zip(group, own, strict=True):
                start = owner._get_model_param_range_map(each)["param"].start
                yield each, Master(shard, Span(each.shape, start, shard.numel(), None), each, ranks)
