"""Libraries that check a device's type against the word "cuda", which no translation can see."""

from typing import Any

import torch
from wrapt import register_post_import_hook

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.translation.devices import Devices

_LIGHTNING = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")


def translate_libraries(devices: Devices) -> None:
    def set_up_device(accelerator: object, device: torch.device) -> None:
        getattr(torch, devices.type).set_device(device)

    def adapt_lightning(module: Any) -> None:
        patches.replace(Reason.CUDA, module.CUDAAccelerator, "setup_device", set_up_device)

    def adapt_accelerate(module: Any) -> None:
        """It runs in one process on an accelerator that is not on its list."""
        if hasattr(module, name := "get_torch_accelerator_backend"):
            patches.replace(Reason.CUDA, module, name, lambda *_, **__: ("cuda", torch.cuda))

    def adapt_hub_kernels(module: Any) -> None:
        """They refuse a device that is not on their list."""
        patches.replace(Reason.CUDA, module, "get_device_type", lambda *_: "cpu")

    for package in () if devices.type == "cuda" else _LIGHTNING:
        register_post_import_hook(adapt_lightning, f"{package}.accelerators.cuda")
    if devices.is_host or devices.backend.simulated:
        register_post_import_hook(adapt_accelerate, "accelerate.utils.imports")
        register_post_import_hook(adapt_hub_kernels, "transformers.integrations.hub_kernels")
