"""Matrix products that cuBLAS has and the CPU lacks: a wider result, and a scale for each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck_sim.refusals import refuse


def _with_out_dtype(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*arguments: Any, **factors: Any) -> Tensor:
        *tensors, out_dtype = arguments
        dtype = tensors[-1].dtype
        if out_dtype != dtype and (out_dtype, dtype.itemsize) != (torch.float32, 2):
            refuse("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
        return product(*(tensor.to(out_dtype) for tensor in tensors), **factors)

    return kernel


def into_out(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the variant of a product that takes `out=`."""

    def kernel(*arguments: Any, out: Tensor, **factors: Any) -> Tensor:
        result = product(*arguments, **factors)
        return out.resize_as_(result).copy_(result)

    return kernel


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    product = _scaled(left, left_scale) @ _scaled(right, right_scale)
    return (product if bias is None else product + bias).to(out_dtype or left.dtype)


def _scaled(matrix: Tensor, scale: Tensor) -> Tensor:
    """There is one scale for the whole matrix, or one for each row, column or block."""
    if scale.dtype != torch.float32:
        raise NotImplementedError(f"sim cannot run aten::_scaled_mm with scales of {scale.dtype}")
    for dim, count in enumerate(scale.shape if scale.dim() == 2 else ()):
        scale = scale.repeat_interleave(-(-matrix.size(dim) // count), dim)
        scale = scale.narrow(dim, 0, matrix.size(dim))
    return matrix.float() * scale


KERNELS = (_scaled_mm,)
OVERLOADS = {
    f"{name}.dtype": _with_out_dtype(getattr(torch, name))
    for name in ("mm", "bmm", "addmm", "baddbmm")
}
