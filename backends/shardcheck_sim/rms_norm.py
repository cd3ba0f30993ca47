"""Fused RMS norm, which CUDA has from torch 2.9. The plain ops keep float32 copies of the input."""

import torch
from torch import Tensor


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _fused_rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    mean = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    rstd = (mean + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


def _fused_rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normalised, gradient = x * rstd, _widened(gradient)
    scaled = gradient if weight is None else gradient * weight
    projection = (scaled * normalised).mean(tuple(range(-len(shape), 0)), keepdim=True)
    of_x = ((scaled - normalised * projection) * rstd).to(x.dtype).contiguous()
    of_weight = None
    if weight is not None and wanted[1]:
        of_weight = (gradient * normalised).reshape(-1, *shape).sum(0).to(weight.dtype)
    return of_x if wanted[0] else None, of_weight


_IS_FUSED = hasattr(torch.ops.aten, _fused_rms_norm_backward.__name__)
KERNELS = (_fused_rms_norm, _fused_rms_norm_backward) if _IS_FUSED else ()
