import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import permutations, starmap
from pathlib import Path
from typing import Any

import torch

from shardcheck import Accelerator


class Cuda(Accelerator):
    """NVIDIA, and AMD through ROCm, where the library is also called nccl."""

    device_type = "cuda"
    collectives = "nccl"
    visible_devices = "CUDA_VISIBLE_DEVICES"
    offers = ("graphs", "group_allocator", "symmetric_memory")
    expectations = Path(__file__).with_name("cuda.toml")
    # NCCL's watchdog would abort a rank on a device-side assert, before it has reported its line.
    environment = {"TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    hint = "it needs a GPU, its driver, and a CUDA or ROCm build of torch"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Either of ROCm's variables overrides CUDA's, and HIP's indexes what ROCR's lets through.
        if torch.version.hip and {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & {*os.environ}:
            self.visible_devices = "HIP_VISIBLE_DEVICES"

    def can_share(self) -> bool:
        return not torch.version.hip  # RCCL has not been tried.

    def share(self) -> None:
        """NCCL refuses two ranks on one card only if it takes them for one host's."""

        def pose_as_a_host() -> None:
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"

        pose_as_a_host()
        os.register_at_fork(after_in_child=pose_as_a_host)
        os.environ["NCCL_IB_DISABLE"] = "1"
        size = os.environ.get("WORLD_SIZE")
        if os.environ.get("LOCAL_WORLD_SIZE", size) == size:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"

    def missing(self) -> dict[str, str]:
        missing = super().missing()
        pairs = permutations(range(self.device_count()), 2)
        generation = torch.cuda.get_device_capability()[0]
        if not torch.version.hip and generation < 8:
            missing["bf16"] = "it is emulated below compute capability 8"
        if torch.version.hip or generation < 9:
            for name in ("group_allocator", "symmetric_memory"):
                missing[name] = "it needs an NVIDIA GPU of compute capability 9 or more"
        elif not self.shares_devices() and not all(
            starmap(torch.cuda.can_device_access_peer, pairs)
        ):
            missing["symmetric_memory"] = "it needs peer access between all of the GPUs"
        if find_spec("triton") is None:
            missing["codegen"] = "Inductor needs triton"
        elif not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            missing["codegen"] = "triton needs a C compiler"
        return missing

    @contextmanager
    def capture(self, stream: Any) -> Iterator[Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            yield graph.replay

    def versions(self) -> dict[str, str]:
        if torch.version.hip:
            return {"rocm": torch.version.hip}
        return {"cuda": str(torch.version.cuda)}
