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
    """Its kernels from the Hub refuse a device that is not on their list."""

    requirement = "transformers>=4.51"
    argument_parser = "hf_argparser"

    def translate(self, devices: "Devices") -> None:
        def adapt(module: Any) -> None:
            patches.replace(Reason.CUDA, module, "get_device_type", lambda *_: "cpu")

        if devices.computes_on_host:
            register_post_import_hook(adapt, "transformers.integrations.hub_kernels")
