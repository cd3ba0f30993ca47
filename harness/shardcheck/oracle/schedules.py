"""Where a scheduler would take the learning rate. Its own counters say little by themselves."""

import copy
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

_RATES = 20_000
"""So many learning rates are worked out ahead, over all of the optimizer's groups."""


def forecast(scheduler: LRScheduler) -> list[list[float]]:
    """Returns each group's rate after each of a scheduler's next steps, while it can take them."""
    groups = [
        {key: float(value) if key == "lr" else value for key, value in group.items()}
        for group in scheduler.optimizer.param_groups
    ]
    twin, rates = _twin(scheduler, SimpleNamespace(param_groups=groups, step=None)), []
    with suppress(Exception), warnings.catch_warnings():  # Some raise at the end of their schedule.
        warnings.simplefilter("ignore")
        for _ in range(_RATES // len(groups)):
            twin.step()
            rates.append([float(group["lr"]) for group in groups])
    return rates


def _twin(value: Any, optimizer: object) -> Any:
    """A deep copy would follow a bound method into the whole trainer."""
    if type(value) in (list, tuple):
        return type(value)(_twin(each, optimizer) for each in value)
    if not isinstance(value, LRScheduler):
        return value
    twin = copy.copy(value)
    own = {name: _twin(each, optimizer) for name, each in vars(value).items()}
    vars(twin).update(own, optimizer=optimizer)
    return twin
