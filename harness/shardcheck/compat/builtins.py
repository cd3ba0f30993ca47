"""What torch's compilers must be told of a function that takes the place of a built-in one."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.jit._builtins import _find_builtin, _register_builtin

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

STARTED: dict[str, Any] = {"_lazy_init": lambda: None, "_lazy_call": lambda call, **_: call()}
"""`torch.cuda`'s answers once CUDA has started. Megatron calls these."""

ALLOCATOR_SETTINGS = "_set_allocator_settings"
MEMORY_TOOLS = ("_record_memory_history", "_dump_snapshot", ALLOCATOR_SETTINGS)
"""The memory tools that torch's documentation tells users to call, though they are private."""


def script_as(replacement: Any, original: Any) -> None:
    """TorchScript knows built-in functions by identity."""
    if op := _find_builtin(original):
        _register_builtin(replacement, op)


def compile_as(replacement: Any, original: Any) -> None:
    script_as(replacement, original)
    torch.compiler.allow_in_graph(replacement)


def run_scripted_functions_as_python(on_call: Callable[[], object]) -> ExitStack:
    """Has a function from `torch.jit.script` call its source, which torch keeps for Dynamo."""

    def call(original: Any, scripted: Any, *args: Any, **kwargs: Any) -> Any:
        if not (source := getattr(scripted, "_torchdynamo_inline", None)):
            return original(scripted, *args, **kwargs)
        on_call()
        return source(*args, **kwargs)

    return patches.wrap(Reason.TORCHSCRIPT, torch.jit.ScriptFunction, "__call__", call)


def holds_data(value: object) -> bool:
    """Whether it is a tensor, and not one that a tracer made up."""
    return isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor | FunctionalTensor)


def convert_device_indices(convert: Callable[[int], int]) -> None:
    """Nearly all of torch's Python finds a device's index by one of these, imported by name."""

    def converted(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        return convert(original(*args, **kwargs))

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and "_get_device_index" in getattr(module, "__dict__", ()):
            patches.wrap(Reason.CUDA, module, "_get_device_index", converted)
