"""Finds a rank's share of an activation in the whole one, by its values."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from shardcheck.oracle.compare import MASKED, largest

_MOST_BLOCKS, _MOST_PAIRS = 256, 2**24


class Place(NamedTuple):
    """Where a part fits best."""

    error: float
    indices: torch.Tensor
    """The flat index in the whole of each of its elements."""


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """In float64, with masks zeroed."""
    return (wide := tensor.double()).where(~(wide.abs() >= MASKED), 0)


def locate(part: torch.Tensor, whole: torch.Tensor, allowed: float, reorders: bool) -> list[Place]:
    """The blocks that it fits, or else the best place, if it can be a part at all.

    A part that is no block has its rows or columns looked for one by one. That is tried for
    a part as large as the whole only if it `reorders`.
    """
    if not 0 < part.numel() <= whole.numel():
        return []
    numbers = torch.arange(whole.numel(), device="cpu").view(whole.shape)

    def place(indices: torch.Tensor) -> Place:
        gaps = (part - whole.take(indices)).abs()
        return Place(math.inf if gaps.isnan().any() else largest(gaps), indices)

    places = [place(numbers[block]) for block in _blocks(part.shape, whole.shape)]
    may_be_scattered = part.ndim and whole.ndim and (reorders or part.shape != whole.shape)
    if may_be_scattered and not any(found.error <= allowed for found in places):
        for indices in _nearest(part, whole, numbers):
            places.append(place(indices.view(part.shape)))
            if places[-1].error <= allowed:
                break
    fitting = [found for found in places if found.error <= allowed]
    return sorted(fitting, key=_error) or sorted(places, key=_error)[:1]


def _error(place: Place) -> float:
    return place.error


def _blocks(part: tuple[int, ...], whole: tuple[int, ...]) -> list[tuple[slice, ...]]:
    if len(part) != len(whole) or any(n > size for n, size in zip(part, whole, strict=True)):
        return []
    spans = [
        [slice(start, start + n) for start in sorted({*range(0, size - n, n), size - n})]
        for n, size in zip(part, whole, strict=True)
    ]
    return list(product(*spans)) if math.prod(map(len, spans)) <= _MOST_BLOCKS else []


def nearest_samples(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor | None:
    """For each index of the part's first dimension, the whole's that is most like it."""
    if not part.ndim or part.shape[1:] != whole.shape[1:] or len(part) * len(whole) > _MOST_PAIRS:
        return None
    ours, theirs = (tensor.reshape(len(tensor), -1).nan_to_num() for tensor in (part, whole))
    return torch.cdist(ours, theirs).argmin(1)


def _nearest(
    part: torch.Tensor, whole: torch.Tensor, numbers: torch.Tensor
) -> Iterator[torch.Tensor]:
    if part.ndim > 2 and (samples := nearest_samples(part, whole)) is not None:
        yield numbers[samples]  # Before rows: two samples may have the same token in one place.
    part, whole, numbers = (
        tensor.reshape(-1, tensor.size(-1)) for tensor in (part, whole, numbers)
    )
    if part.size(1) == whole.size(1) and len(part) * len(whole) <= _MOST_PAIRS:
        yield numbers[torch.cdist(part, whole).argmin(1)]
    elif part.size(1) < whole.size(1) and part.size(1) * whole.size(1) <= _MOST_PAIRS:
        for [rows] in _blocks((len(part),), (len(whole),)):
            yield numbers[rows, torch.cdist(part.T, whole[rows].T).argmin(1)]
