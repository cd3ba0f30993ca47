"""Lightning's `Trainer` and `Fabric`, under both names of each package."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.integrations.interface import Integration

if TYPE_CHECKING:
    from shardcheck.translation import Devices

_PACKAGES = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


class Lightning(Integration):
    """Lightning's trainers name their own number of devices, and refuse any but CUDA's."""

    requirement = "lightning>=2.5"

    def translate(self, devices: "Devices") -> None:
        import torch

        def set_up_device(accelerator: object, device: torch.device) -> None:
            getattr(torch, devices.type).set_device(device)

        def adapt(module: Any) -> None:
            patches.replace(Reason.CUDA, module.CUDAAccelerator, "setup_device", set_up_device)

        def build_ddp(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            """Lightning broadcasts the weights on a new stream, and never waits for that.

            No script can mend this race, and a card ends the broadcast before training starts.
            """
            wrapped = original(*args, **options)
            devices.backend.synchronize()
            devices.changes["the host waited for the stream on which Lightning builds DDP"] = None
            return wrapped

        def wait_for_ddp(module: Any) -> None:
            is_fabric = "fabric" in module.__name__
            name = "setup_module" if is_fabric else "_setup_model"
            patches.wrap(Reason.CUDA, module.DDPStrategy, name, build_ddp)

        for package in _PACKAGES if devices.backend.simulated else ():
            register_post_import_hook(wait_for_ddp, f"{package}.strategies.ddp")
        for package in () if devices.type == "cuda" else _PACKAGES:
            register_post_import_hook(adapt, f"{package}.accelerators.cuda")

    def convert_device_count(self, convert: Callable[[Any], Any]) -> None:
        def adapt(module: Any) -> None:
            trainer = getattr(module, _TRAINERS[module.__name__])
            patches.convert(Reason.LAUNCH, trainer, "__init__", devices=convert)

        for name in _TRAINERS:
            register_post_import_hook(adapt, name)
