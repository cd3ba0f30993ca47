"""Autocast, and the other state that code asks for by the name of a device's type."""

from collections.abc import Callable
from typing import Any

import torch

from shardcheck.compat import autocast, builtins, patches
from shardcheck.compat.patches import Reason
from shardcheck.translation.devices import Devices


def translate_autocast(devices: Devices) -> None:
    def start(
        original: Callable[..., None],
        context: Any,
        device_type: Any,
        dtype: Any = None,
        *args: Any,
        **options: Any,
    ) -> None:
        kind = devices.translate(device_type)
        if devices.is_host and devices.stands_for_a_gpu and kind == "cpu":
            autocast.cast_as_cuda()
            is_inside = torch.is_autocast_enabled("cpu")
            dtype = dtype or (None if is_inside else torch.float16)
        original(context, kind, dtype, *args, **options)

    def naming_a_type(count: int) -> Callable[..., Any]:
        """The type comes first, and means CUDA if it is left out."""

        def call(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if options:
                return original(*args, **{k: devices.translate(v) for k, v in options.items()})
            kind, *rest = args if len(args) == count else (devices.type, *args)
            return original(devices.translate(kind), *rest)

        return call

    patches.wrap(Reason.CUDA, torch.autocast, "__init__", start)
    patches.convert(Reason.CUDA, torch.amp.GradScaler, "__init__", device=devices.translate)
    if devices.type == "cuda":
        return
    for owner, name in (torch.amp, "custom_fwd"), (torch.amp, "custom_bwd"):
        patches.convert(Reason.CUDA, owner, name, device_type=devices.translate)
    patches.convert(Reason.CUDA, torch.random, "fork_rng", device_type=devices.translate)
    calls = {
        **dict.fromkeys(("is_autocast_enabled", "get_autocast_dtype"), naming_a_type(1)),
        **dict.fromkeys(("set_autocast_enabled", "set_autocast_dtype"), naming_a_type(2)),
        "get_autocast_gpu_dtype": lambda _: torch.get_autocast_dtype(devices.type),
    }
    for name, call in calls.items():
        original = getattr(torch, name)
        patches.wrap(Reason.CUDA, torch, name, call)
        builtins.script_as(getattr(torch, name), original)
