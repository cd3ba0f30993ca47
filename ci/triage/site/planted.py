"""A vendor's package: a copy of `sim` with the one fault that the variable PLANTED names.

With PLANTED_LOG in its place, nothing is wrong, and that file lists the tests that meet each fault.
"""

import itertools
import os
import warnings
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from planted_faults import FAULTS, Fault

import shardcheck_sim.registration  # noqa: F401

_calls, _libraries, _noted = itertools.count(1), [], set()


def _first_tensor(value: Any) -> torch.Tensor:
    while isinstance(value, list | tuple):
        value = next(item for item in value if isinstance(item, torch.Tensor | list | tuple))
    return value


def _wrong(fault: Fault, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    applies = fault.when(_first_tensor(args)) and not next(_calls) % fault.every
    if applies and fault.change is None:
        raise NotImplementedError(f"Could not run '{fault.op}' on this device")
    result = run()
    if applies:
        if is_collective := fault.op.startswith("c10d."):
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        if (tensor := _first_tensor(args if is_collective else result)).numel():
            tensor.copy_(fault.change(tensor.cpu()))
    return result


def _noting(op: str, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    for name, fault in FAULTS.items():
        if fault.op == op and (name, test) not in _noted and fault.when(_first_tensor(args)):
            _noted.add((name, test))
            with open(os.environ["PLANTED_LOG"], "a") as file:
                file.write(f"{name} {test}\n")
    return run()


def _install(name: str, around: Callable[..., Any]) -> None:
    op = reduce(getattr, name.split("."), torch.ops)
    own = torch.library.get_kernel(op, "PrivateUse1")

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(partial(own.call_boxed, keys, *args, **kwargs), args)

    _libraries.append(torch.library.Library(op.namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it takes another kernel's place.
        _libraries[-1].impl(op, kernel, "PrivateUse1", with_keyset=True)


if _fault := FAULTS.get(os.environ.get("PLANTED", "")):
    _install(_fault.op, partial(_wrong, _fault))
elif "PLANTED_LOG" in os.environ:
    for _op in {fault.op for fault in FAULTS.values()}:
        _install(_op, partial(_noting, _op))
