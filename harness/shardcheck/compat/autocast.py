"""Makes the host's autocast cast what CUDA's does. torch has CUDA's lists only in a C++ header."""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_KEY = torch._C.DispatchKey.AutocastCPU
_LIST = re.compile(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)")
_ENTRY = re.compile(r'_\((\w+)(?:, (\w+))?\)|"([\w.]+)"')
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_Policy = Callable[[list[torch.Tensor]], torch.dtype]


def _lower(tensors: list[torch.Tensor]) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _widest(tensors: list[torch.Tensor]) -> torch.dtype:
    return torch.float32 if torch.float32 in {t.dtype for t in tensors} else _lower(tensors)


def _float32(tensors: list[torch.Tensor]) -> torch.dtype:
    return torch.float32


_POLICIES: dict[str, _Policy] = {
    "LOWER_PRECISION_FP": _lower,
    "PROMOTE": _widest,
    **dict.fromkeys(("FP32", "FP32_SET_OPT_DTYPE", "DIFFERENT_REDISPATCH_SIGNATURE"), _float32),
}


def _cudas_lists() -> Iterator[tuple[str, _Policy]]:
    header = Path(torch.__file__).with_name("include") / "ATen/autocast_mode.h"
    for title, entries in _LIST.findall(header.read_text()):
        for name in _ENTRY.findall(entries) if title in _POLICIES else ():
            yield ".".join(filter(None, name)), _POLICIES[title]
    for name in _RECURRENT:  # cuDNN's run in float16, whichever dtype autocast was given.
        for overload in ("input", "data"):
            yield f"{name}.{overload}", lambda tensors: torch.float16


def _is_cast(value: object) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.is_cpu and value.dtype != torch.float64  # type: ignore[attr-defined]


def _to(dtype: torch.dtype, values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if _is_cast(t) else t, values)


def _run(op: Any, policy: _Policy | None, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        tensors = list(filter(_is_cast, tree_leaves((args, kwargs))))
        if policy:
            args, kwargs = _to(dtype := policy(tensors), (args, kwargs))
            if policy is not _lower:
                return op(*args, **kwargs)
            # CUDA sums these in float32, and most CPUs are many times quicker that way too.
            args, kwargs = _to(torch.float32, (args, kwargs))
            return _to(dtype, op(*args, **kwargs))
        try:
            return op(*args, **kwargs)
        except RuntimeError:  # The CPU casts this one because it has no kernel in half precision.
            args, kwargs = _to(torch.float32, (args, kwargs))
            return _to(_widest(tensors), op(*args, **kwargs))


@cache
def cast_as_cuda() -> torch.library.Library:
    """Makes the host's autocast follow CUDA's lists, for the life of the process."""
    listed = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY.name)
    policies: dict[str, _Policy | None] = {name.removeprefix("aten::"): None for name in listed}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That these replace torch's own kernels.
        for name, policy in (policies | dict(_cudas_lists())).items():
            packet, _, overload = name.partition(".")
            if op := getattr(getattr(torch.ops.aten, packet, None), overload or "default", None):
                library.impl(op, torch.compiler.disable(partial(_run, op, policy)), _KEY.name)
    return library
