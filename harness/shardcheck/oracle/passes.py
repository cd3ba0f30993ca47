"""One forward and backward pass of any copy of the model, and what it showed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import pipelining, tensors
from shardcheck.oracle import shards
from shardcheck.oracle.compare import parameters_of
from shardcheck.oracle.pytrees import map_tensors, tensors_in

Loss = Callable[[Any, Any], torch.Tensor]


class Spot(NamedTuple):
    """Where an activation was seen."""

    module: str
    side: str
    place: int
    call: int

    def __str__(self) -> str:
        call = f" in its call {self.call}" if self.call > 1 else ""
        return f"{self.side} {self.place} of {title(self.module)}{call}"


@dataclass
class Pass:
    """What was observed in one forward and backward."""

    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    ran_own_backward: bool = False
    calls: list[str] = field(default_factory=list)
    """The watched modules, in the order that they ran."""
    activations: dict[Spot, torch.Tensor] = field(default_factory=dict)
    """Their inputs and outputs, in order."""
    distributed: set[Spot] = field(default_factory=set)
    """Those that are the local part of a DTensor."""
    gradients: list[str] = field(default_factory=list)
    """The parameters that got one, in the order that backward finished them. On the host."""

    def results(self) -> dict[str, torch.Tensor]:
        return {str(spot): value for spot, value in self.activations.items()} | {
            "the loss": self.loss
        }


def title(module_name: str) -> str:
    return module_name or "the root"


def copy_batch(batch: Any, device: torch.device | str, floats: torch.dtype | None = None) -> Any:
    """A copy of the batch for one pass, which may change it."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    return map_tensors(place, batch)


def run_on_host(model: nn.Module, loss: Loss, batch: Any, watched: Iterable[str]) -> Pass:
    model.zero_grad()
    with watching({name: model.get_submodule(name) for name in watched}) as seen:
        value = require_scalar(loss(model, batch))
        seen.ran_own_backward = any(parameter.grad is not None for parameter in model.parameters())
        if not seen.ran_own_backward and value.requires_grad:
            value.backward()
    seen.loss = value.detach().reshape(())
    seen.gradients = _in_order_of_backward(model, seen.calls)
    return seen


def _in_order_of_backward(model: nn.Module, calls: list[str]) -> list[str]:
    """A gradient is finished where its parameter was first used."""
    first = {module: number for number, module in reversed(list(enumerate(calls)))}

    def first_use(name: str) -> int:
        return (
            first.get(name, -1) if name in first or not name else first_use(name.rpartition(".")[0])
        )

    names = [name for name, parameter in parameters_of(model).items() if parameter.grad is not None]
    return sorted(names, key=first_use, reverse=True)


def require_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise TypeError(f"loss(model, batch) must return a tensor of one element, not {got:.200}")
    return loss


@contextmanager
def watching(modules: dict[str, nn.Module]) -> Iterator[Pass]:
    seen, times = Pass(), Counter[str]()

    def keep(name: str, side: str, value: Any) -> None:
        for index, tensor in enumerate(tensors_in(value)):
            if tensor.is_floating_point():
                spot = Spot(name, side, index, times[name])
                seen.activations[spot] = shards.local(tensor).clone()
                seen.distributed |= {spot} if isinstance(tensor, DTensor) else set()

    def counts() -> bool:
        """A checkpoint's recomputation is not a call."""
        return not (tensors.in_backward() or pipelining.is_inferring_shapes())

    @torch.compiler.disable
    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if counts():
            times[name] += 1
            seen.calls.append(name)
            keep(name, "input", (args, kwargs))

    @torch.compiler.disable
    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if counts():
            keep(name, "output", output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(
                module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield seen
