"""Megatron Core. It has no public way to say which elements of a parameter its optimizer holds."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from shardcheck.integrations.interface import Integration, Master

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer"


class Megatron(Integration):
    """Megatron's optimizers step float32 copies, which are whole or in flat partitions."""

    requirement = "megatron-core>=0.16"

    def masters(self, parameters: Sequence[Any]) -> Iterator[tuple[Any, Master]]:
        from shardcheck.compat.fsdp1 import Span

        for each in parameters:
            if (main := getattr(each, "main_param", None)) is not None:
                yield each, Master(main, Span(each.shape, 0, each.numel(), None), each, [])
        yield from _partitions() if _OPTIMIZER in sys.modules else ()


def _partitions() -> Iterator[tuple[Any, Master]]:
    """Yields the partitions of the distributed optimizer.

    A later entry for a parameter replaces an earlier one.
    """
    import torch.distributed as dist

    from shardcheck.compat.fsdp1 import Span

    kind = sys.modules[_OPTIMIZER].DistributedOptimizer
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
