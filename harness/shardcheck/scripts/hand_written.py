"""Sees the steps of a script that has no optimizer, and updates its parameters by hand."""

import gc
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from shardcheck.compat import patches, tensors
from shardcheck.oracle.pytrees import tensors_in

_ASSIGNMENTS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
_KEEP_THE_VALUES = ("requires_grad_", "share_memory_", "detach_")


class HandWritten:
    """Stands for an optimizer. Its rate and its state are the script's own, and are not seen."""

    def __init__(self) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": []}]
        self.state: dict[torch.Tensor, Any] = {}


class ParameterWrites(TorchFunctionMode):
    """Between two forwards, calls `on_write` before each write after a backward."""

    def __init__(self, on_write: Callable[[], object]) -> None:
        super().__init__()
        self.optimizer, self._on_write = HandWritten(), on_write
        self._storages: set[int] = set()
        self._is_pushed = self.has_gradients = False

    @cached_property
    def is_needed(self) -> bool:
        """A mode slows every operator, so a script with an optimizer never gets one."""
        return not any(issubclass(type(each), Optimizer) for each in gc.get_objects())

    def start(self, parameters: Iterable[torch.Tensor], output: Any) -> None:
        trained = self.optimizer.param_groups[0]["params"] = [
            each for each in parameters if each.requires_grad
        ]
        self._storages = _storages(trained)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(self._note_backward)
        if not tensors.has_function_modes():  # The end of the script's own would remove ours.
            self._is_pushed = bool(self.__enter__())

    def stop(self) -> None:
        self._storages = set()
        if self._is_pushed and tensors.innermost_function_mode() is self:
            self._is_pushed = False
            self.__exit__(None, None, None)

    def _note_backward(self, gradient: torch.Tensor) -> None:
        self.has_gradients = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        if not torch.compiler.is_compiling():
            func, written = patches.original_of(func), (kwargs or {}).get("out")
            written = args[:1] if _writes_in_place(func) else written
            if self.has_gradients and self._storages & _storages(tensors_in(written)):
                self._on_write()
        return func(*args, **(kwargs or {}))


def _writes_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_THE_VALUES
    return is_in_place or name in _ASSIGNMENTS or func == torch.Tensor.data.__set__  # type: ignore[attr-defined]


def _storages(values: Iterable[torch.Tensor]) -> set[int]:
    return {tensors.storage_id(part) for each in values for part in tensors.plain_parts(each)}


def means_to_train() -> bool:
    """Whether the process has an optimizer, or a parameter with a gradient."""
    return any(
        issubclass(type(each), Optimizer) or (type(each) is nn.Parameter and each.grad is not None)
        for each in gc.get_objects()
    )
