"""Finds gradients that are all a little too large or too small.

In half precision, single elements are several percent off even in correct code. Those errors
point every way, so they cancel in a least-squares slope over all gradients. A wrong scale stays.
"""

import math
from collections.abc import Mapping

import torch

from shardcheck.oracle import tolerance

_SMALLEST = 0.01
Tensors = Mapping[str, torch.Tensor]


def wrong_scale(observed: Tensors, exact: Tensors, native: Tensors, rounding: float) -> str | None:
    """`native` is the host's run in the same dtypes. `rounding` is what the reduction adds."""
    names = [name for name in exact if name in observed and name in native]
    least = max(_SMALLEST, rounding) * tolerance.current().factor
    slope, _ = _fit(observed, exact, names)
    to_native, scatter = _fit(observed, native, names)
    # Where the device rounds as the host does, it follows the native run closely.
    is_native_scaled = abs(to_native - 1) > max(least, 2 * scatter)
    # Where it does not, it may stray as far as the host's own rounding does.
    bias, noise = _fit(native, exact, names)
    stray = max(least, noise / 2, 2 * abs(bias - 1))
    if not is_native_scaled and not (abs(slope - 1) > stray and abs(to_native - 1) > stray):
        return None
    return (
        f"the gradients are on the whole {to_native if is_native_scaled else slope:.3f} times what "
        "they should be, though rounding could explain each one alone"
    )


def relative_distance(values: Tensors, reference: Tensors) -> float:
    """Over all tensors together."""
    slope, scatter = _fit(values, reference, [name for name in reference if name in values])
    return math.hypot(slope - 1, scatter)


def _fit(values: Tensors, reference: Tensors, names: list[str]) -> tuple[float, float]:
    """The slope of `values` over `reference`, and the size of what is left, relative to it."""
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for name in names:
        x, y = (_flat(tensors[name]) for tensors in (reference, values))
        sums += torch.stack([x @ x, x @ y, y @ y])
    xx, xy, yy = sums.tolist()
    if not 0 < xx < math.inf:
        return 1.0, 0.0
    return xy / xx, math.sqrt(max(yy / xx - (xy / xx) ** 2, 0))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.flatten().double()
