import platform
import shutil
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from shardcheck import Backend, Unavailable


class Cpu(Backend):
    """Host processes over gloo. Its streams and events are torch's placeholders."""

    device_type = "cpu"
    collectives = "gloo"
    runs_on_host = True
    lacks = {
        "device_memory": "its memory is the host's",
        "pinned_memory": "pinning needs an accelerator",
        "memory_stats": "the host allocator keeps none",
        "streams": "its streams are placeholders",
        "reduce_premul_sum": "gloo has no PREMUL_SUM",
    }

    def require(self) -> None:
        if not dist.is_available() or not dist.is_backend_available(self.collectives):
            raise Unavailable(
                f"torch {torch.__version__} has no collective library {self.collectives!r}"
            )

    def missing(self) -> dict[str, str]:
        missing = super().missing()
        if not any(map(shutil.which, ("g++", "clang++"))):
            missing["codegen"] = "Inductor needs a C++ compiler"
        return missing

    def device_count(self) -> None:
        return None

    def device_name(self) -> str:
        return platform.machine()

    def bind(self, index: int) -> torch.device:
        return torch.device("cpu")

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def synchronize(self) -> None:
        torch.cpu.synchronize()

    def stream(self) -> Any:
        return torch.cpu.Stream()

    def current_stream(self) -> Any:
        return torch.cpu.current_stream()

    def use_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cpu.stream(stream)

    def event(self) -> Any:
        return torch.cpu.Event()
