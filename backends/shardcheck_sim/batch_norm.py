"""The kernels of `SyncBatchNorm`. torch has them for accelerators only."""

import torch
from torch import Tensor


def _rows(x: Tensor) -> Tensor:
    """A row for each channel, in at least float32."""
    return x.transpose(0, 1).flatten(1).to(torch.promote_types(x.dtype, torch.float32))


def _along(channels: Tensor | None, x: Tensor, default: float = 0.0) -> Tensor | float:
    return default if channels is None else channels.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_rows(x), dim=1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.to(means.dtype).sum()
    shares = counts.to(means.dtype)[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.data.copy_(running * (1 - momentum) + value * momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    normalised = (x - _along(mean, x)) * _along(invstd, x)
    return (normalised * _along(weight, x, 1.0) + _along(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    total = _rows(gradient).sum(1)
    centred = (_rows(gradient) * (_rows(x) - mean[:, None])).sum(1)
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    projected = (x - _along(mean, x)) * _along(centred * invstd**2 / count, x)
    scale = _along(invstd, x) * _along(weight, x, 1.0)
    return ((gradient - _along(total / count, x) - projected) * scale).to(x.dtype)


KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
