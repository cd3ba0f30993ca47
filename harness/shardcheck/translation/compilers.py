"""`torch.compile`. Another compiler in Inductor's place would pass what Inductor fails."""

from typing import Any, NoReturn

import torch

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.translation.devices import Devices


def translate_compilers(devices: Devices) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise devices.no_counterpart("Inductor")

    def chosen(compiler: Any) -> Any:
        return refuse if compiler in (None, "inductor") else compiler

    if not devices.backend.has("codegen"):
        patches.convert(Reason.COMPILE, torch, "compile", backend=chosen)
