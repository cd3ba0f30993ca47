"""Watches an unsharded pass for what FSDP2's hooks would not be able to follow.

It finds facts for the rules. Some are false leads, so they are shown only beside a real failure.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardcheck.compat import fsdp, tensors
from shardcheck.oracle.kinds import Fact
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.record import title
from shardcheck.oracle.tensors import parameters_of
from shardcheck.parallelisms.parallelism import Facts

_ONLY_READS_METADATA = ("__get__", "type_as", "new_", "_like", "requires_grad_", "register_hook")


class Dataflow(TorchFunctionMode):
    """Follows each parameter's uses, and which tensors backward passes through."""

    def __init__(self, model: nn.Module, units: dict[tuple[str, ...], list[str]]) -> None:
        """`units` maps the names of each unit's modules to the names of its parameters."""
        super().__init__()
        self.hazards: dict[tuple[str, ...], tuple[Fact, dict[str, str]]] = {}
        """The first of each unit, as a fact."""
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
            self._note(unit, Fact.SECOND_BACKWARD)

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
                self._note(unit, Fact.USED_OUTSIDE_ITS_UNIT, name=name)
            # A view's own node is replaced when it is changed in place; its base's is not.
            elif node := tensors.base(outputs[0]).grad_fn:
                node.register_prehook(partial(self._need, unit, name))
        return result

    def _need(self, unit: tuple[str, ...], name: str, gradients: Any) -> None:
        if unit in self._reached:
            return
        outputs = self._outputs.get(unit, [])
        if any(tensors.base(t) is not t and tensors.version(t) != seen for t, seen in outputs):
            self._note(unit, Fact.OUTPUT_CHANGED_IN_PLACE)
        elif not outputs:
            self._note(unit, Fact.OPAQUE_OUTPUT, type=self._returned.get(unit, "value"))
        else:
            self._note(unit, Fact.BYPASSED_OUTPUT, name=name)

    def _note(self, unit: tuple[str, ...], fact: Fact, **about: str) -> None:
        self.hazards.setdefault(unit, (fact, about | {"unit": ", ".join(map(title, unit))}))


def lost_by_sharding(model: nn.Module, before: dict[str, torch.Tensor]) -> Facts:
    """Finds what a pass did to parameters that their sharded replacements would not keep."""
    for name, parameter in parameters_of(model).items():
        if not torch.equal(parameter.detach().nan_to_num(), before[name].nan_to_num()):
            yield Fact.CHANGED_IN_FORWARD, name
        if tensors.has_gradient_hooks(parameter):
            yield Fact.GRADIENT_HOOK, name
        if parameter.grad is not None and parameter.grad.is_sparse:
            yield Fact.SPARSE_GRADIENT, name
