"""`GradScaler` does not say whether it has unscaled an optimizer's gradients, or what it found."""

from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import OptState


def unscale(scaler: Any, optimizer: Any, must_skip: Callable[[bool], bool]) -> bool:
    """`must_skip` is told whether they overflow, and its answer counts for the scaler's update."""
    state = scaler._per_optimizer_states[id(optimizer)]
    if state["stage"] is OptState.READY:
        scaler.unscale_(optimizer)
    flags = state["found_inf_per_device"].values()
    skips = must_skip(any(bool(flag) for flag in flags))
    for flag in flags:
        flag.fill_(skips)
    return skips


def with_headroom(start: Callable[..., None], scaler: Any, *args: Any, **options: Any) -> None:
    """Starts a scaler at a sixteenth of its scale.

    The scale settles just below overflow, where another run's rounding may tip it over.
    """
    start(scaler, *args, **options)
    if scaler.is_enabled():
        scaler._init_scale /= 16


def good_steps(scaler: Any) -> int:
    """Since its scale last changed."""
    return int(scaler.state_dict()["_growth_tracker"])
