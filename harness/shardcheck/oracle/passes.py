"""One forward and backward pass of any copy of the model, and what it showed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import tensors
from shardcheck.oracle.pytrees import map_tensors, tensors_in

Loss = Callable[[Any, Any], torch.Tensor]


@dataclass
class Pass:
    """What was observed in one forward and backward."""

    loss: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    ran_own_backward: bool = False
    calls: list[str] = field(default_factory=list)
    """The units' modules, in the order that they ran."""
    activations: dict[str, torch.Tensor] = field(default_factory=dict)
    """Their inputs and outputs, in order, by description."""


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
        if not seen.ran_own_backward:
            if not value.requires_grad:
                raise ValueError("the loss does not depend on any trainable parameter")
            value.backward()
    seen.loss = value.detach().reshape(())
    return seen


def require_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise TypeError(f"loss(model, batch) must return a tensor of one element, not {got:.200}")
    return loss


@contextmanager
def watching(modules: dict[str, nn.Module]) -> Iterator[Pass]:
    seen, times = Pass(), Counter[str]()

    def keep(name: str, side: str, value: Any) -> None:
        call = f" in its call {times[name]}" if times[name] > 1 else ""
        for index, tensor in enumerate(tensors_in(value)):
            if tensor.is_floating_point() and not isinstance(tensor, DTensor):
                seen.activations[f"{side} {index} of {title(name)}{call}"] = tensor.detach().clone()

    @torch.compiler.disable
    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not tensors.in_backward():  # A checkpoint's recomputation is not a call.
            times[name] += 1
            seen.calls.append(name)
            keep(name, "input", (args, kwargs))

    @torch.compiler.disable
    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not tensors.in_backward():
            keep(name, "output", output)

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(
                module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(after, name)))
        yield seen
