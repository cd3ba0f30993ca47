"""A copy of `sim` with one fault, which the variable PLANTED names. It is a vendor's package."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from planted_faults import FAULTS, Fault

import shardcheck_sim.registration  # noqa: F401

_calls, _libraries = itertools.count(1), []


def _first_tensor(value: Any) -> torch.Tensor:
    while isinstance(value, list | tuple):
        value = next(item for item in value if isinstance(item, torch.Tensor | list | tuple))
    return value


def _spoil(fault: Fault, arguments: tuple[Any, ...], result: Any) -> None:
    """On the host's side of the memory, so that no kernel of the device is involved."""
    tensor = _first_tensor(arguments if result is None else result)
    if tensor.numel() and fault.when(_first_tensor(arguments)) and not next(_calls) % fault.every:
        tensor.copy_(fault.change(tensor.cpu()))


def _kernel(fault: Fault, op: Any) -> Callable[..., Any]:
    original = torch.library.get_kernel(op, "PrivateUse1")

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if fault.change is None and fault.when(_first_tensor(args)):
            raise NotImplementedError(f"Could not run '{op.name()}' on this device")
        result = original.call_boxed(keys, *args, **kwargs)
        if fault.change and op.namespace == "c10d":
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            _spoil(fault, args, None)
        elif fault.change:
            _spoil(fault, args, result)
        return result

    return kernel


def _noting(op: Any, faults: dict[str, Fault], log: str) -> Callable[..., Any]:
    """Changes nothing, and writes down which tests would meet which faults."""
    original, seen = torch.library.get_kernel(op, "PrivateUse1"), set()

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        for name, fault in faults.items():
            if (name, test) not in seen and fault.when(_first_tensor(args)):
                seen.add((name, test))
                with open(log, "a") as file:
                    file.write(f"{name} {test}\n")
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _install(name: str, kernel: Callable[[Any], Callable[..., Any]]) -> None:
    op = functools.reduce(getattr, name.split("."), torch.ops)
    _libraries.append(torch.library.Library(op.namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it takes another kernel's place.
        _libraries[-1].impl(op, kernel(op), "PrivateUse1", with_keyset=True)


if _fault := FAULTS.get(os.environ.get("PLANTED", "")):
    _install(_fault.op, functools.partial(_kernel, _fault))
elif _log := os.environ.get("PLANTED_LOG"):
    for _op in {fault.op for fault in FAULTS.values()}:
        _own = {name: fault for name, fault in FAULTS.items() if fault.op == _op}
        _install(_op, functools.partial(_noting, faults=_own, log=_log))
