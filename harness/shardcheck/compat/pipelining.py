"""A pipeline's schedule has no public list of its stages. Its package is slow to import."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason

_PACKAGE = "torch.distributed.pipelining"
_TRIAL_PASSES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")


def stages_of(value: object) -> list[Any]:
    """Returns the stages of a pipeline schedule, or a stage itself.

    For anything else it is empty.
    """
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


def around_schedules(around: Callable[..., Any]) -> None:
    """A schedule's step is a forward and a backward. It goes to `around(step, schedule, ...)`."""

    def adapt(module: Any) -> None:
        for kind in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
            patches.wrap(Reason.SKIPPING, kind, "step", around)

    register_post_import_hook(adapt, f"{_PACKAGE}.schedules")


def losses_in(owner: object, options: dict[str, Any]) -> list[Any]:
    """The list to which a schedule's step adds its losses."""
    given = options.get("losses") if stages_of(owner) else None
    return [] if given is None else given  # type: ignore[no-any-return]
