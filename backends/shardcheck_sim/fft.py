"""Fourier transforms in float16, which torch's own code allows on CUDA and on no outside device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck_sim.refusals import refuse

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_NARROWER = {wide: narrow for narrow, wide in _WIDER.items()}
TRANSFORMS = [
    f"fft_{kind}fft{rank}" for kind in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")
]


def as_cufft(op: Any) -> Callable[..., Tensor]:
    def transform(x: Tensor, *arguments: Any) -> Tensor:
        if x.dtype not in _WIDER:
            return op.decompose(x, *arguments)
        result = op.decompose(x.to(_WIDER[x.dtype]), *arguments)
        is_plain = not any(arguments[:1]) and arguments[1:2] in ((), (-1,))
        length = (x if result.is_complex() else result).size(-1)
        if is_plain and length & (length - 1):
            refuse("cuFFT only supports dimensions whose sizes are powers of two in half precision")
        return result.to(_NARROWER[result.dtype])

    return transform
