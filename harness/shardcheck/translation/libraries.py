"""What users' code gets from `torch.version` and `torch.backends`, on a device that is not CUDA."""

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from shardcheck.compat.tensors import can_use_attention
from shardcheck.protocol import cards
from shardcheck.translation.cuda import missing
from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import overlay

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_PREFERENCES = ("preferred_blas_library", "preferred_linalg_library")


def answer_for_libraries(devices: Devices) -> None:
    """Answers for cuDNN and cuBLAS. Flags such as `allow_tf32` work in any build already."""

    def keeping_the_default(preferred: Any, backend: object = None) -> Any:
        return preferred()

    cuda = torch.backends.cuda
    answers: dict[str, Any] = {
        "is_built": lambda: True,
        "is_flash_attention_available": lambda: True,
        "cufft_plan_cache": missing("torch.backends.cuda.cufft_plan_cache", devices),
        **{name: lambda *_, **__: 0 for name in vars(cuda) if name.endswith("_workspace_size")},
        **{name: partial(keeping_the_default, getattr(cuda, name)) for name in _PREFERENCES},
        **{f"can_use_{n}_attention": partial(can_use_attention, k) for n, k in _KERNELS.items()},
    }
    overlay(cuda, answers)
    overlay(torch.version, {"cuda": torch.version.cuda or cards.CUDA})
    overlay(torch.backends.cudnn, {"is_available": lambda: True, "version": lambda: cards.CUDNN})
