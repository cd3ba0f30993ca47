"""The path that every accelerator shares: its `torch.<device type>` module."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.backend.interface import Backend, Unavailable
from shardcheck.compat.torch_state import autoload_vendors


class Accelerator(Backend):
    """Subclass this, and declare how the device differs."""

    @property
    def module(self) -> Any:
        return getattr(torch, self.device_type)

    def require(self) -> None:
        if not hasattr(torch, self.device_type):
            raise Unavailable(f"torch {torch.__version__} has no module torch.{self.device_type}")
        if not self.module.is_available() or not self.device_count():
            hidden = (
                f" ({self.visible_devices}={','.join(self.visible())})" if self.visible() else ""
            )
            raise Unavailable(
                f"torch {torch.__version__} finds no {self.device_type} device{hidden}"
            )
        if not dist.is_available() or not dist.is_backend_available(self.collectives):
            raise Unavailable(
                f"torch {torch.__version__} has no collective library {self.collectives!r}"
            )

    def device_count(self) -> int:
        return int(self.module.device_count())

    def device_name(self) -> str:
        describe = getattr(self.module, "get_device_name", None)
        return str(describe(0)) if describe else self.device_type

    def device_memory(self) -> int | None:
        describe = None if self.simulated else getattr(self.module, "get_device_properties", None)
        return getattr(describe(0), "total_memory", None) if describe else None

    def bind(self, index: int) -> torch.device:
        self.module.set_device(index)
        return torch.device(self.device_type, index)

    def versions(self) -> dict[str, str]:
        modules = [sys.modules.get(name.partition(".")[0]) for name in self.imports]
        return {m.__name__: str(m.__version__) for m in modules if m and hasattr(m, "__version__")}

    def seed(self, seed: int) -> None:
        if hasattr(self.module, "manual_seed_all"):
            self.module.manual_seed_all(seed)

    def synchronize(self) -> None:
        self.module.synchronize()

    def stream(self) -> Any:
        return self.module.Stream()

    def current_stream(self) -> Any:
        return self.module.current_stream()

    def use_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.module.stream(stream)

    def event(self) -> Any:
        return self.module.Event()

    def memory_allocated(self) -> int:
        return int(self.module.memory_allocated())

    def peak_memory(self) -> int:
        return int(self.module.max_memory_allocated())

    def reset_peak_memory(self) -> None:
        self.module.reset_peak_memory_stats()


class Undeclared(Accelerator):
    """Whatever `torch.accelerator` reports, for a device that no backend declares."""

    collectives = ""
    lacks = dict.fromkeys(
        ("reduce_avg", "reduce_premul_sum", "float64", "float8", "codegen"),
        "no backend declares it for this device",
    )

    def load(self) -> None:
        autoload_vendors()
        found = torch.accelerator.current_accelerator()
        if found is None:
            raise Unavailable("torch.accelerator reports no device")
        self.device_type = found.type
        library = dist.Backend.default_device_backend_map.get(found.type)
        if library in (None, "fake"):
            library = "gloo"
        self.collectives = self.collectives or str(library)
        self._borrows_gloo = self.collectives == "gloo"

    def require(self) -> None:
        super().require()
        for name in ("set_device", "current_device", "Stream", "Event", "stream", "current_stream"):
            if not hasattr(self.module, name):
                raise Unavailable(f"FSDP2 needs torch.{self.device_type}.{name}, which is missing")

    def missing(self) -> dict[str, str]:
        missing = super().missing()
        if not hasattr(self.module, "max_memory_allocated"):
            missing["memory_stats"] = f"torch.{self.device_type} has no max_memory_allocated"
        return missing
