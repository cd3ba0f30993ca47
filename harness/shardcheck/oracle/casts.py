"""Mixed precision, as data. A host copy casts as all ranks' parts of the model do, together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardcheck.compat.fsdp import map_as_casts_do
from shardcheck.oracle.record import title
from shardcheck.oracle.tensors import dtype_name, largest

_Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Cast:
    """What becomes of some modules' tensors. Dtypes are names, so that it can be exchanged."""

    modules: list[str]
    parameters: list[str]
    computes_in: str | None = None
    casts_inputs: bool = False
    returns_in: str | None = None
    reduces_in: str | None = None


@dataclass
class RoundedInput:
    """An input that a cast changed by more than an activation's rounding."""

    unit: str
    before: float
    after: float
    whole_numbers: bool


@dataclass
class Casts:
    """The mixed-precision casts of a whole model."""

    casts: list[Cast]
    rounded: list[RoundedInput] = field(default_factory=list)

    @property
    def dtypes(self) -> list[torch.dtype]:
        names = (n for c in self.casts for n in (c.computes_in, c.returns_in, c.reduces_in))
        return [getattr(torch, name) for name in names if name]

    def add_to(self, model: nn.Module, rounds: bool = True) -> None:
        """Make a host copy cast as the parallel model does, or do all of that but the rounding."""
        for cast in self.casts:
            dtype = cast.computes_in and getattr(torch, cast.computes_in)
            for parameter in map(model.get_parameter, cast.parameters):
                if rounds and dtype and parameter.is_floating_point():
                    parameter.data = parameter.data.to(dtype)
            for name in cast.modules:
                module = model.get_submodule(name)
                if dtype and cast.casts_inputs:
                    change = partial(self._round, title(name), dtype) if rounds else _unchanged
                    hook = partial(_change_inputs, change)
                    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
                if cast.returns_in:
                    to = partial(torch.Tensor.to, dtype=getattr(torch, cast.returns_in))
                    module.register_forward_hook(partial(_change, to if rounds else _unchanged))

    def _round(self, unit: str, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        cast = tensor.to(dtype)
        values = tensor.detach().flatten().double()
        change = (
            (cast.detach().flatten() - values).abs().where((values > -1e4) & (values < 1e30), 0)
        )
        if largest(change) > 2**-5:
            at, whole = change.argmax(), bool((values == values.round()).all())
            self.rounded.append(
                RoundedInput(unit, float(values[at]), float(cast.flatten()[at].detach()), whole)
            )
        return cast


def _change_inputs(change: _Change, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _change(change, module, args, (args, kwargs))


def _change(change: _Change, module: nn.Module, args: Any, output: Any) -> Any:
    return map_as_casts_do(lambda t: change(t) if t.is_floating_point() else t, output)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def name_of(dtype: torch.dtype | None) -> str | None:
    return dtype_name(dtype) if dtype else None
