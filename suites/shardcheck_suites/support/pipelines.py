"""Cutting a model into stages, and running them under any of torch's schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

ONE_STAGE = ("GPipe", "1F1B")
LOOPED = ("LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
SPLITTING = ("InterleavedZeroBubble", *V_SHAPED)
"""They compute the gradients of the inputs apart from those of the weights."""
SCHEDULES = (*ONE_STAGE, *LOOPED, *V_SHAPED)


def stages_per_rank(schedule: str) -> int:
    return 1 if schedule in ONE_STAGE else 2


def own_stages(schedule: str, rank: int, ranks: int, stages: int) -> list[int]:
    return [rank, stages - 1 - rank] if schedule in V_SHAPED else list(range(rank, stages, ranks))


def cut(model: nn.Sequential, schedule: str, line: DeviceMesh, stages: int) -> dict[int, Any]:
    """This rank's stages, by number. The other ranks' layers leave the model."""
    ends = [len(model) * number // stages for number in range(stages + 1)]
    own = own_stages(schedule, line.get_local_rank(), line.size(), stages)
    parts = {number: model[ends[number] : ends[number + 1]] for number in own}
    for place, layer in enumerate(model):
        if not any(layer in part.children() for part in parts.values()):
            model[place] = nn.Identity()
    return parts


class Pipeline:
    """One rank's stages under a schedule."""

    def __init__(
        self,
        parts: dict[int, nn.Module],
        schedule: str,
        line: DeviceMesh,
        device: torch.device,
        microbatches: int,
        loss: Callable[..., torch.Tensor] | None,
        **options: Any,
    ) -> None:
        count = len(parts) * line.size()
        self.stages = [
            pipelining.PipelineStage(part, number, count, device, group=line.get_group())
            for number, part in parts.items()
        ]
        given = self.stages[0] if schedule in ONE_STAGE else self.stages
        self.schedule = getattr(pipelining, f"Schedule{schedule}")(
            given, microbatches, loss, **options
        )
        self.is_first, self.is_last = 0 in parts, count - 1 in parts

    def step(self, batch: Any, method: str = "step", **options: Any) -> Any:
        inputs, target = batch[:-1] if self.is_first else (), batch[-1] if self.is_last else None
        return getattr(self.schedule, method)(*inputs, target=target, **options)
