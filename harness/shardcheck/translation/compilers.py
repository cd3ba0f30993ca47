"""`torch.compile`. Another compiler in Inductor's place would pass what Inductor fails."""

from typing import Any, NoReturn

import torch

from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import converting


def translate_compilers(devices: Devices) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise devices.no_counterpart("Inductor")

    def chosen(compiler: Any) -> Any:
        return refuse if compiler in (None, "inductor") else compiler

    if not devices.backend.has("codegen"):
        torch.compile = converting(torch.compile, backend=chosen)
