"""A pipeline's schedule has no public list of its stages. Its package is slow to import."""

import sys
import traceback
from typing import Any

_PACKAGE = "torch.distributed.pipelining"
_TRIAL_PASSES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")


def stages_of(value: object) -> list[Any]:
    """Those of a schedule, or a stage itself. Empty for anything else."""
    if _PACKAGE not in sys.modules:
        return []
    if isinstance(value, sys.modules[f"{_PACKAGE}.stage"]._PipelineStageBase):
        return [value]
    if isinstance(value, sys.modules[f"{_PACKAGE}.schedules"]._PipelineSchedule):
        return list(getattr(value, "_stages", None) or [value._stage])
    return []


def is_inferring_shapes() -> bool:
    """A stage's first forward is a trial, on made-up values."""
    frames = traceback.walk_stack(sys._getframe()) if _PACKAGE in sys.modules else ()
    return any(frame.f_code.co_name in _TRIAL_PASSES for frame, _ in frames)
