"""Finds a rank's share of an activation in the whole one, by its values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.tensors import MASKED, extreme

_MOST_BLOCKS, _MOST_PAIRS, _MOST_CALLS = 256, 2**24, 32


@dataclass
class Place:
    """The place of a rank's part of an activation in the whole activation."""

    error: float
    bounds: shards.Bounds
    whole: torch.Size

    @cached_property
    def indices(self) -> torch.Tensor:
        """The flat index in the whole of each of its elements."""
        return shards.take(_numbers(self.whole), self.bounds)


def _numbers(shape: torch.Size) -> torch.Tensor:
    return torch.arange(shape.numel(), device="cpu").view(shape)


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in float32 or wider, with the huge values of masks set to zero."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return wide if extreme(wide) < MASKED else wide.where(~(wide.abs() >= MASKED), 0)


def runs_of(calls: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """Yields the reference's calls in which a rank's call may lie, by their numbers.

    That is any single call, or all the calls of one shape together, as with microbatches.
    """
    yield from ([number] for number in range(min(len(calls), _MOST_CALLS)))
    alike: dict[torch.Size, list[int]] = {}
    for number, tensor in enumerate(calls):
        if tensor.ndim:
            alike.setdefault(tensor.shape[1:], []).append(number)
    yield from (numbers for numbers in alike.values() if len(numbers) > 1)


def joined(calls: Sequence[torch.Tensor], run: list[int]) -> torch.Tensor:
    return calls[run[0]] if len(run) == 1 else torch.cat([calls[number] for number in run])


def locate(
    part: torch.Tensor, whole: torch.Tensor, enough: float, reorders: bool, by_rows: bool = True
) -> list[Place]:
    """The places where it fits best, if it can be a part at all. Blocks of zeros are all alike.

    Unless a block is near `enough`, its samples, rows or columns are looked for one by one. That is
    tried for a part as large as the whole only if it `reorders`. Rows are the last resort, as
    those of an embedding are found in any batch.
    """
    if not 0 < part.numel() <= whole.numel():
        return []

    def place(bounds: shards.Bounds) -> Place:
        error = extreme(part - shards.take(whole, bounds))
        return Place(math.inf if math.isnan(error) else error, bounds, whole.shape)

    blocks = _blocks(part.shape, whole.shape)
    places = [place([[[span.start, span.stop]] for span in block]) for block in blocks]
    may_be_scattered = part.ndim and whole.ndim and (reorders or part.shape != whole.shape)
    if may_be_scattered and not any(found.error <= enough for found in places):
        for indices in _nearest(part, whole, _numbers(whole.shape), by_rows):
            places.append(place(indices.reshape(part.shape)))
            if places[-1].error <= enough:
                break
    least = min((found.error for found in places), default=0.0)
    return [found for found in places if found.error == least]


def _blocks(part: tuple[int, ...], whole: tuple[int, ...]) -> list[tuple[slice, ...]]:
    if len(part) != len(whole) or any(n > size for n, size in zip(part, whole, strict=True)):
        return []
    spans = [
        [slice(start, start + n) for start in sorted({*range(0, size - n, n), size - n})]
        for n, size in zip(part, whole, strict=True)
    ]
    return list(product(*spans)) if math.prod(map(len, spans)) <= _MOST_BLOCKS else []


def nearest_samples(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor | None:
    """Finds, for each sample of a part, the sample of the whole tensor that is most like it."""
    if len(part) * len(whole) > _MOST_PAIRS:
        return None
    ours, theirs = (tensor.reshape(len(tensor), -1).nan_to_num() for tensor in (part, whole))
    return torch.cdist(ours.double(), theirs.double()).argmin(1)


def _nearest(
    part: torch.Tensor, whole: torch.Tensor, numbers: torch.Tensor, by_rows: bool
) -> Iterator[torch.Tensor]:
    # Samples first, as two may have one token in one place. A block is some heads, or less padding.
    for block in _blocks(part.shape[1:], whole.shape[1:]):
        if (samples := nearest_samples(part, whole[(slice(None), *block)])) is not None:
            yield numbers[(slice(None), *block)][samples]
    if not by_rows:
        return
    part, whole, numbers = (
        tensor.reshape(-1, tensor.size(-1)) for tensor in (part, whole, numbers)
    )
    if part.size(1) == whole.size(1) and (rows := nearest_samples(part, whole)) is not None:
        yield numbers[rows]
    elif part.size(1) < whole.size(1):
        for [span] in _blocks((len(part),), (len(whole),)):
            if (columns := nearest_samples(part.T, whole[span].T)) is not None:
                yield numbers[span, columns]
