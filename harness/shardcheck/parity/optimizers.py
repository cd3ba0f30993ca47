"""What the user's `optimizer` function returned: optimizers, schedulers, or both."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from shardcheck.oracle.record import settings_of
from shardcheck.parity.program import Optimizer


class Optimizers:
    """The optimizers and schedulers of one copy of the model."""

    def __init__(self, make: Optimizer | None, parameters: Iterable[nn.Parameter]) -> None:
        # Frozen ones too, since the loss may thaw them.
        trainable = [parameter for parameter in parameters if parameter.is_floating_point()]
        self.given = (make or _adamw)(trainable) if trainable else ()
        parts: list[Any] = (
            list(self.given) if isinstance(self.given, tuple | list) else [self.given]
        )
        if not all(hasattr(part, "step") for part in parts):
            raise TypeError(
                "optimizer(parameters) must return an optimizer, a scheduler, or a tuple of them, "
                f"not {self.given!r:.200}"
            )
        self.schedulers = [part for part in parts if _is_scheduler(part)]
        owned = (part.optimizer if _is_scheduler(part) else part for part in parts)
        self._optimizers = list(dict.fromkeys(owned))

    def step(self, around_optimizers: AbstractContextManager[Any]) -> None:
        with around_optimizers:
            for optimizer in self._optimizers:
                optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()

    def divide_the_work(self) -> bool:
        """Among the ranks, as `ZeroRedundancyOptimizer` does."""
        return any(hasattr(each, "process_group") for each in self._optimizers)

    def with_settings_of(self, other: "Optimizers") -> "Optimizers":
        for ours, theirs in zip(self.groups(), other.groups(), strict=True):
            ours.update({key: value for key, value in theirs.items() if key != "params"})
        return self

    def stateful(self) -> list[Any]:
        return [
            each for each in (*self._optimizers, *self.schedulers) if hasattr(each, "state_dict")
        ]

    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in getattr(each, "param_groups", ())]

    def settings(self) -> dict[torch.Tensor, dict[str, Any]]:
        return {p: own for each in self._optimizers for p, own in settings_of(each).items()}

    def state(self, parameter: torch.Tensor) -> dict[str, Any]:
        """`ZeroRedundancyOptimizer` keeps it in an optimizer of its own, on one rank."""
        keepers = (getattr(each, "optim", each) for each in self._optimizers)
        return {
            k: v
            for each in keepers
            for k, v in getattr(each, "state", {}).get(parameter, {}).items()
        }


def _is_scheduler(part: Any) -> bool:
    return hasattr(part, "optimizer") and not hasattr(part, "param_groups")


def _adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    alike = len({getattr(parameter, "device_mesh", None) for parameter in parameters}) == 1
    optimizer = torch.optim.AdamW(parameters, lr=1e-2, foreach=alike)
    # A checkpoint would bring the choice of the layout that saved it.
    optimizer.register_load_state_dict_post_hook(lambda o: o.param_groups[0].update(foreach=alike))
    return optimizer
