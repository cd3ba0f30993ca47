"""Global settings that are cheap to read and can be put back."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from shardcheck.compat import dynamo, torch_state


class Setting(NamedTuple):
    """How to read one, and how to write back what was read."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def settings(device_type: str) -> dict[str, Setting]:
    backends, future = torch.backends, torch.__future__
    found = {
        "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
        "default device": Setting(torch_state.default_device, torch_state.set_default_device),
        "grad mode": Setting(torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": Setting(torch.get_num_threads, torch.set_num_threads),
        "anomaly mode": Setting(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda flags: torch.set_anomaly_enabled(*flags),
        ),
        "determinism": Setting(
            torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
        ),
        "filling": _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
        "warn always": Setting(torch.is_warn_always_enabled, torch.set_warn_always),
        "autocast cache": Setting(
            torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
        ),
        "autocast nesting": Setting(_autocast_nesting, _set_autocast_nesting),
        "print options": Setting(
            torch_state.print_options().copy, torch_state.print_options().update
        ),
        "validation": Setting(
            torch_state.validates_distributions,
            torch.distributions.Distribution.set_default_validate_args,
        ),
        "swap on conversion": Setting(
            future.get_swap_module_params_on_conversion, future.set_swap_module_params_on_conversion
        ),
        "overwrite on conversion": Setting(
            future.get_overwrite_module_params_on_conversion,
            future.set_overwrite_module_params_on_conversion,
        ),
        "precision": Setting(torch_state.precision, torch_state.set_precision),
        "mkldnn": _attribute(backends.mkldnn, "enabled"),
        "debug level": Setting(
            torch.distributed.get_debug_level, torch.distributed.set_debug_level
        ),
        "working directory": Setting(_working_directory, os.chdir),
        "import path": Setting(lambda: sys.path[:], partial(_replace_items, sys.path)),
    }
    for name in ("enabled", "benchmark", "deterministic"):
        found[f"cudnn {name}"] = _attribute(backends.cudnn, name)
    for kernel in ("flash", "mem_efficient", "math"):
        found[f"{kernel} attention"] = Setting(
            getattr(backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{kernel}_sdp"),
        )
    for dtype in ("fp16", "bf16"):
        name = f"allow_{dtype}_reduced_precision_reduction"
        found[name] = _attribute(backends.cuda.matmul, name)
    for kind in {"cpu", "cuda", device_type}:
        for name, read, write in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            with suppress(RuntimeError):  # Not every device has autocast.
                read(kind)
                found[f"{kind} {name}"] = Setting(partial(read, kind), partial(write, kind))
    for module in dynamo.CONFIG_MODULES:
        found[module] = Setting(*dynamo.overrides(module))
    return found


def _attribute(owner: object, name: str) -> Setting:
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _replace_items(target: list[str], items: list[str]) -> None:
    target[:] = items


def _working_directory() -> str | None:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_nesting(depth: int) -> None:
    while _autocast_nesting() > depth:
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
