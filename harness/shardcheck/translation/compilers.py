"""`torch.compile`. Only the backend's own compiler takes Inductor's place."""

from typing import Any, NoReturn

import torch

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.translation.devices import Devices


def translate_compilers(devices: Devices) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise devices.no_counterpart("Inductor")

    def chosen(compiler: Any) -> Any:
        own = devices.backend.compiler if devices.backend.has("codegen") else refuse
        return own if compiler in (None, "inductor") else compiler

    if not devices.backend.has("codegen") or devices.backend.compiler != "inductor":
        patches.convert(Reason.COMPILE, torch, "compile", backend=chosen)
