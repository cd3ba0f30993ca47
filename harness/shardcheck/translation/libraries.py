"""Libraries that check a device's type against the word "cuda", which no translation can see."""

from typing import Any

import torch

from shardcheck.translation.devices import Devices
from shardcheck.translation.imports import when_imported

_LIGHTNING = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")


def translate_libraries(devices: Devices) -> None:
    def set_up_device(accelerator: object, device: torch.device) -> None:
        getattr(torch, devices.type).set_device(device)

    def adapt_lightning(module: Any) -> None:
        module.CUDAAccelerator.setup_device = set_up_device

    def adapt_accelerate(module: Any) -> None:
        """It runs in one process on an accelerator that is not on its list."""
        if hasattr(module, "get_torch_accelerator_backend"):
            module.get_torch_accelerator_backend = lambda *_, **__: ("cuda", torch.cuda)

    def adapt_hub_kernels(module: Any) -> None:
        """They refuse a device that is not on their list."""
        module.get_device_type = lambda *_: "cpu"

    for package in () if devices.type == "cuda" else _LIGHTNING:
        when_imported(f"{package}.accelerators.cuda", adapt_lightning)
    if devices.is_host or devices.backend.simulated:
        when_imported("accelerate.utils.imports", adapt_accelerate)
        when_imported("transformers.integrations.hub_kernels", adapt_hub_kernels)
