"""Libraries that check a device's type against the word "cuda", which no translation can see."""

from types import SimpleNamespace
from typing import Any

import torch
from wrapt import register_post_import_hook

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.translation.devices import Devices

_LIGHTNING = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")


@torch.no_grad()
def _adam(chunk: int, overflow: Any, lists: list[list[torch.Tensor]], *settings: Any) -> None:
    rate, beta1, beta2, eps, step, is_decoupled, corrects, decay = settings
    first, second = (1 - beta**step if corrects else 1 for beta in (beta1, beta2))
    for gradient, value, mean, square in zip(*lists, strict=True):
        gradient = gradient if is_decoupled else gradient + decay * value
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        change = mean / first / ((square / second).sqrt() + eps)
        value.sub_(change + decay * value if is_decoupled else change, alpha=rate)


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

    def adapt_deepspeed(module: Any) -> None:
        def load(original: Any, builder: Any, *args: Any, **options: Any) -> Any:
            if builder.name == "fused_adam":
                devices.changes["DeepSpeed's fused Adam ran as plain operators"] = None
                return SimpleNamespace(multi_tensor_adam=_adam)
            if isinstance(builder, module.CUDAOpBuilder) and "cpu" not in builder.name:
                raise devices.no_counterpart(f"DeepSpeed's kernel {builder.name}")
            return original(builder, *args, **options)

        patches.wrap(Reason.CUDA, module.OpBuilder, "load", load)

    for package in () if devices.type == "cuda" else _LIGHTNING:
        register_post_import_hook(adapt_lightning, f"{package}.accelerators.cuda")
    if devices.is_host or devices.backend.simulated:
        register_post_import_hook(adapt_accelerate, "accelerate.utils.imports")
        register_post_import_hook(adapt_deepspeed, "deepspeed.ops.op_builder.builder")
        register_post_import_hook(adapt_hub_kernels, "transformers.integrations.hub_kernels")
