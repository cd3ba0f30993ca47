"""Hugging Face's accelerate."""

from typing import TYPE_CHECKING, Any

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.integrations.interface import Integration

if TYPE_CHECKING:
    from shardcheck.translation import Devices


class Accelerate(Integration):
    """Adapts accelerate, which runs in one process on an accelerator that is not on its list."""

    requirement = "accelerate>=1"

    def translate(self, devices: "Devices") -> None:
        import torch

        def adapt(module: Any) -> None:
            if hasattr(module, name := "get_torch_accelerator_backend"):
                patches.replace(Reason.CUDA, module, name, lambda *_, **__: ("cuda", torch.cuda))

        if devices.computes_on_host:
            register_post_import_hook(adapt, "accelerate.utils.imports")
