"""Makes an unsharded copy on the host behave as FSDP2's units do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from shardcheck.compat.fsdp import Unit, map_as_casts_do
from shardcheck.oracle.compare import largest, parameters_of
from shardcheck.oracle.passes import title
from shardcheck.parallelisms.fsdp2.dataflow import Dataflow, lost_by_sharding

_Cast = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class RoundedInput:
    """An input that a policy's cast changed by more than an activation's rounding."""

    unit: str
    before: float
    after: float
    whole_numbers: bool


def add_fsdp_methods(module: nn.Module) -> None:
    """So that a loss may call `set_requires_gradient_sync` and the like on any copy."""
    for method in vars(FSDPModule):
        if not method.startswith("_"):
            vars(module).setdefault(method, lambda *args, **kwargs: UnshardHandle())


class Fsdp2:
    """A model's units, as the `Parallelism` that the reference asks for."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units
        self._rounded: list[RoundedInput] = []
        self.modules = [name for unit in units for name in unit.modules]
        self.dtypes = [
            dtype
            for policy in (unit.policy for unit in units)
            for dtype in (policy.param_dtype, policy.reduce_dtype, policy.output_dtype)
            if dtype
        ]

    def add_methods(self, model: nn.Module) -> None:
        for name in self.modules:
            add_fsdp_methods(model.get_submodule(name))

    def add_casts(self, model: nn.Module, rounds: bool = True) -> None:
        for unit in self._units:
            dtype, output_dtype = unit.policy.param_dtype, unit.policy.output_dtype
            for parameter in map(model.get_parameter, unit.parameters):
                if rounds and dtype and parameter.is_floating_point():
                    parameter.data = parameter.data.to(dtype)
            for name in unit.modules:
                module = model.get_submodule(name)
                if dtype and unit.policy.cast_forward_inputs:
                    cast = partial(self._cast_input, title(name), dtype) if rounds else _unchanged
                    hook = partial(_cast_inputs, cast)
                    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
                if output_dtype:
                    cast = partial(torch.Tensor.to, dtype=output_dtype) if rounds else _unchanged
                    module.register_forward_hook(partial(_cast_output, cast))

    @contextmanager
    def find_hints(self, model: nn.Module, hints: list[str]) -> Iterator[None]:
        dataflow = Dataflow(model, {tuple(unit.modules): unit.parameters for unit in self._units})
        before = {name: p.detach().clone() for name, p in parameters_of(model).items()}
        with dataflow.watching():
            yield
        hints += [*dataflow.hints.values(), *lost_by_sharding(model, before)]

    def take_rounded_inputs(self) -> list[RoundedInput]:
        """Those seen since the last call."""
        rounded, self._rounded = self._rounded, []
        return rounded

    def _cast_input(self, unit: str, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        cast = tensor.to(dtype)
        values = tensor.detach().flatten().double()
        change = (
            (cast.detach().flatten() - values).abs().where((values > -1e4) & (values < 1e30), 0)
        )
        if largest(change) > 2**-5:
            at, whole = change.argmax(), bool((values == values.round()).all())
            self._rounded.append(
                RoundedInput(unit, float(values[at]), float(cast.flatten()[at].detach()), whole)
            )
        return cast


def _cast_inputs(cast: _Cast, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast_output(cast, module, args, (args, kwargs))


def _cast_output(cast: _Cast, module: nn.Module, args: Any, output: Any) -> Any:
    return map_as_casts_do(lambda t: cast(t) if t.is_floating_point() else t, output)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
