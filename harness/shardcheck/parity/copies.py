"""Independent, equal copies of the user's model, made without touching one that the user holds."""

import copy
from collections.abc import Callable
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardcheck.oracle.randomness import seed_host


class ModelCopies:
    """Builds the model as often as needed, always with the same values."""

    def __init__(self, factory: Callable[[], nn.Module], seed: int) -> None:
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                "model must be a function that builds it, as in model=lambda: MyModel()"
            )
        self._factory, self._seed = factory, seed
        self.original = self._build()
        """Never sharded or changed."""
        self._held = {id(part) for part in _parts(self.original)}

    def _build(self) -> nn.Module:
        seed_host(self._seed)
        model = self._factory()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model() must return an nn.Module, not {type(model).__name__}")
        return model

    def make(self) -> nn.Module:
        # Building anew is preferred, because `deepcopy` leaves closures pointing at the original.
        model = self._build()
        if not self._held.isdisjoint(map(id, _parts(model))):
            model = copy.deepcopy(model)
        with torch.no_grad():
            for ours, theirs in zip(tensors(model), tensors(self.original), strict=True):
                if not ours.is_meta:
                    ours.copy_(theirs)
        return model

    def make_on_host(self) -> nn.Module:
        model = self.make().to("cpu") if not self.on_meta else self.make()
        real: dict[int, torch.Tensor] = {}  # Not `to_empty`, which unties shared weights.
        for module in model.modules():
            for name, tensor in _own_tensors(module):
                if tensor.is_meta:
                    zeros = torch.zeros_like(tensor, device="cpu")
                    if isinstance(tensor, nn.Parameter):
                        zeros = nn.Parameter(zeros, tensor.requires_grad)
                    setattr(module, name, real.setdefault(id(tensor), zeros))
            if isinstance(module, nn.SyncBatchNorm):  # It refuses the host, and has no one to ask.
                module.forward = MethodType(nn.BatchNorm1d.forward, module)  # type: ignore[method-assign]
        return model

    @property
    def on_meta(self) -> bool:
        return any(tensor.is_meta for tensor in tensors(self.original))


def tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def _parts(model: nn.Module) -> chain[object]:
    return chain(model.modules(), tensors(model))
