"""`histc` of integers, with which a mixture of experts counts its tokens. The CPU's takes none."""

import torch
from torch import Tensor


def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    return torch.histc(x if x.is_floating_point() else x.double(), bins, low, high).to(x.dtype)


KERNELS = (histc,)
