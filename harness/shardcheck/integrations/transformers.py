"""Hugging Face's transformers. huggingface_models.py builds its models for `shardcheck check`."""

from typing import TYPE_CHECKING, Any

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.integrations.interface import Integration

if TYPE_CHECKING:
    from shardcheck.translation import Devices

MODEL_MODULES = ("transformers.modeling_layers", "transformers.generation.utils")
"""The slow imports that all of its models need."""


class Transformers(Integration):
    """Hugging Face's models and `Trainer`, with the libraries built on them, such as TRL."""

    requirement = "transformers>=4.51"
    argument_parser = "hf_argparser"

    def translate(self, devices: "Devices") -> None:
        def use_host_kernels(module: Any) -> None:
            """The kernels from the Hub refuse a device that is not on their list."""
            patches.replace(Reason.CUDA, module, "get_device_type", lambda *_: "cpu")

        def hide_triton(module: Any) -> None:
            """Code that asks for Triton first has plain operators to fall back on."""
            patches.replace(Reason.CUDA, module, "is_triton_available", lambda *_, **__: False)

        if devices.computes_on_host:
            register_post_import_hook(use_host_kernels, "transformers.integrations.hub_kernels")
        if not devices.takes_triton_kernels:
            # The package may have bound the name before the script imported torch.
            for name in ("transformers.utils.import_utils", "transformers.utils"):
                register_post_import_hook(hide_triton, name)
