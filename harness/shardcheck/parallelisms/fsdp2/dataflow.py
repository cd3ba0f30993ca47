"""Watches an unsharded pass for what FSDP2's hooks would not be able to follow.

Its findings are hints. Some are false leads, so they are shown only beside a real failure.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardcheck.compat import fsdp, tensors
from shardcheck.oracle.compare import parameters_of
from shardcheck.oracle.passes import title
from shardcheck.oracle.pytrees import tensors_in

_ONLY_READS_METADATA = ("__get__", "type_as", "new_", "_like", "requires_grad_", "register_hook")


class Dataflow(TorchFunctionMode):
    """Follows each parameter's uses, and which tensors backward passes through."""

    def __init__(self, model: nn.Module, units: dict[tuple[str, ...], list[str]]) -> None:
        """`units` maps the names of each unit's modules to the names of its parameters."""
        super().__init__()
        self.hints: dict[tuple[str, ...], str] = {}
        self._model, self._units = model, units
        self._owners = {
            id(model.get_parameter(name)): (unit, name) for unit in units for name in units[unit]
        }
        self._running: list[tuple[str, ...]] = []
        self._outputs: dict[tuple[str, ...], list[tuple[torch.Tensor, int]]] = {}
        self._returned: dict[tuple[str, ...], str] = {}
        self._reached: set[tuple[str, ...]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in self._units:
                for module in map(self._model.get_submodule, unit):
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, unit))
                    )
                    stack.enter_context(module.register_forward_hook(partial(self._leave, unit)))
            with self:
                yield

    def _enter(self, unit: tuple[str, ...], *_: Any) -> None:
        if not tensors.in_backward():
            self._running.append(unit)

    def _leave(self, unit: tuple[str, ...], module: nn.Module, args: Any, output: Any) -> None:
        if tensors.in_backward():
            return
        self._running.remove(unit)
        self._returned[unit] = type(output).__name__
        for tensor in fsdp.hookable_tensors(output):  # As FSDP2 does.
            self._outputs.setdefault(unit, []).append((tensor, tensors.version(tensor)))
            tensor.register_hook(partial(self._reach, unit))

    def _reach(self, unit: tuple[str, ...], gradient: torch.Tensor) -> None:
        self._reached.add(unit)
        if torch.is_grad_enabled():
            self._hint(
                unit,
                f"a backward with create_graph=True, as for a gradient penalty, passes through "
                f"{_name(unit)}, and FSDP2 frees its parameters before the second backward. "
                "Hint: set_reshard_after_backward(False), and reshard() each unit after backward; "
                "on an accelerator, also torch.autograd.set_multithreading_enabled(False).",
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(word in getattr(func, "__name__", "") for word in _ONLY_READS_METADATA):
            return result
        outputs = list(tensors_in(result))
        for tensor in tensors_in((args, kwargs or {})) if outputs else ():
            if id(tensor) not in self._owners:
                continue
            unit, name = self._owners[id(tensor)]
            if unit not in self._running:
                self._hint(
                    unit,
                    f"{name} is used outside the forward of its unit, {_name(unit)}, where it is "
                    "not gathered. Hint: use it in that forward, let an enclosing unit own it, "
                    "or name the method in register_fsdp_forward_method().",
                )
            # A view's own node is replaced when it is changed in place; its base's is not.
            elif node := tensors.base(outputs[0]).grad_fn:
                node.register_prehook(partial(self._need, unit, name))
        return result

    def _need(self, unit: tuple[str, ...], name: str, gradients: Any) -> None:
        if unit in self._reached:
            return
        outputs = self._outputs.get(unit, [])
        if any(tensors.base(t) is not t and tensors.version(t) != seen for t, seen in outputs):
            how = (
                "it is a view, and the caller changes it in place. "
                "Hint: change it out of place, or clone it first"
            )
        elif not outputs:
            how = (
                f"it finds no tensor that needs a gradient in the {self._returned.get(unit)} that "
                "forward returns. Hint: return the tensors bare, or in a tuple, list or dict"
            )
        else:
            how = (
                f"backward reaches {name} without passing through it, by a tensor that the module "
                "keeps or computes after its output. Hint: return that tensor from forward too"
            )
        self._hint(unit, f"FSDP2 cannot hook the output of {_name(unit)}: {how}.")

    def _hint(self, unit: tuple[str, ...], text: str) -> None:
        self.hints.setdefault(unit, text)


def lost_by_sharding(model: nn.Module, before: dict[str, torch.Tensor]) -> Iterator[str]:
    """After a pass: what it did to parameters that their sharded replacements would not keep."""
    for name, parameter in parameters_of(model).items():
        if not torch.equal(parameter.detach().nan_to_num(), before[name].nan_to_num()):
            yield (
                f"forward changes {name} in place, and FSDP2 discards the gathered copy that was "
                "changed. Hint: change it between steps, where it is sharded, or use a buffer."
            )
        if tensors.has_gradient_hooks(parameter):
            yield (
                f"{name} has a gradient hook, which stays on the parameter that fully_shard "
                "replaces. Hint: change the gradient after backward."
            )
        if parameter.grad is not None and parameter.grad.is_sparse:
            yield f"{name} gets a sparse gradient, which FSDP2 cannot reduce. Hint: sparse=False."


def _name(unit: tuple[str, ...]) -> str:
    return ", ".join(map(title, unit))
