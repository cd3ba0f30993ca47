"""How a step on the whole batch weighs its shares, and whether their samples interact."""

import torch

from shardcheck.compare.comparison import unclipped
from shardcheck.compare.record import CompareRecord
from shardcheck.compare.trials import Weighing
from shardcheck.oracle.tensors import distance, largest
from shardcheck.oracle.tolerance import are_unequal, coarsest, rounding

_LEAST_ELEMENTS = 4
"""Fewer may be a multiple of others by chance."""


def fit(whole: list[CompareRecord], shares: list[CompareRecord]) -> Weighing:
    """`whole` has the records of all ranks of one run."""
    dtype = coarsest(*(each.dtype for each in (*whole, *shares)))
    near = max(2e-4, 3 * rounding(dtype))
    weights, left = _fit_of_parameters(whole, shares)
    unequal, interacts = list[float](), False
    for where, (values, joined) in whole[0].output_gradients.items():
        own = [each.output_gradients[where] for each in shares if where in each.output_gradients]
        parts = [each.gradient for each in own]
        rows, widths = [len(part) for part in parts], {part.size(1) for part in parts}
        if sum(rows) != len(joined) or min(part.numel() for part in parts) < _LEAST_ELEMENTS:
            continue
        if widths != {joined.size(1)}:  # As the scores of each sample against all the others.
            interacts |= joined.size(1) == sum(part.size(1) for part in parts)
            continue
        # A script that cuts microbatches from a batch gives a joined one other samples.
        gap = distance(values, torch.cat([each.values for each in own]))
        if (
            gap <= near * largest(values)
            and len(own) == len(shares)
            and all(p.any() for p in parts)
        ):
            factors, rests = zip(*map(_multiple, joined.split(rows), parts), strict=True)
            interacts |= max(rests) > near
            spread = (max(factors) - min(factors)) / (max(map(abs, factors)) or 1)
            if max(rests) <= min(near, spread / 3) and are_unequal(factors, dtype):
                unequal = unequal or list(factors)
    return Weighing(weights, left < max(1e-3, near), unequal, interacts)


def _multiple(joined: torch.Tensor, own: torch.Tensor) -> tuple[float, float]:
    """The factor that brings a share's gradient nearest to the joined run's, and what is left."""
    joined, own = joined.double(), own.double()
    factor = float((joined * own).sum() / own.square().sum())
    return factor, float((joined - factor * own).norm() / joined.norm().clamp(min=1e-300))


def _fit_of_parameters(
    whole: list[CompareRecord], shares: list[CompareRecord]
) -> tuple[list[float], float]:
    runs = [*map(unclipped, shares), unclipped(*whole)]
    products = torch.zeros(len(runs), len(runs), dtype=torch.float64)
    for name, like in runs[-1][0].items():
        terms = ((own.get(name, like * 0), f) for own, f in runs)
        alike = ((each if each.shape == like.shape else like * 0, f) for each, f in terms)
        rows = torch.stack([each.real.flatten().double() * factor for each, factor in alike])
        products += rows @ rows.T
    weights = torch.linalg.pinv(products[:-1, :-1]) @ products[:-1, -1]
    left = 1 - weights @ products[:-1, -1] / products[-1, -1].clamp(min=1e-300)
    return weights.tolist(), float(left.clamp(min=0).sqrt())
