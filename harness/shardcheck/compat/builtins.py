"""What torch's compilers must be told of a function that takes the place of a built-in one."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.jit._builtins import _find_builtin, _register_builtin

STARTED: dict[str, Any] = {"_lazy_init": lambda: None, "_lazy_call": lambda call, **_: call()}
"""`torch.cuda`'s answers once CUDA has started. Megatron calls these."""


def script_as(replacement: Any, original: Any) -> None:
    """TorchScript knows built-in functions by identity."""
    if op := _find_builtin(original):
        _register_builtin(replacement, op)


def compile_as(replacement: Any, original: Any) -> None:
    script_as(replacement, original)
    torch.compiler.allow_in_graph(replacement)


def holds_data(value: object) -> bool:
    """Whether it is a tensor, and not one that a tracer made up."""
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor | FunctionalTensor)
