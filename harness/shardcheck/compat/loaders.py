"""A `DataLoader` has no hook, and its iterators are private classes."""

from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Any

from torch.utils.data import IterableDataset, dataloader

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

_Around = Callable[[Callable[[Any], Any], Any], Any]


def around_batches(around: _Around) -> ExitStack:
    """Makes every `DataLoader` take its batches from `around(fetch, iterator)`."""
    return patches.wrap(Reason.DATA, dataloader._BaseDataLoaderIter, "__next__", around)


def around_indices(around: _Around) -> ExitStack:
    """The same for each batch's indices, which are drawn ahead of it."""
    return patches.wrap(Reason.DATA, dataloader._BaseDataLoaderIter, "_next_index", around)


def workers_of_a_stream(iterator: Any) -> int:
    return int(iterator._num_workers) if isinstance(iterator._dataset, IterableDataset) else 0


def source_of(iterator: Any) -> tuple[Any, Any, int]:
    """Returns the dataset, the sampler and the batch size of a loader's iterator."""
    batches = iterator._index_sampler
    return (
        iterator._dataset,
        getattr(batches, "sampler", batches),
        getattr(batches, "batch_size", 1),
    )


def length_of(iterator: Any) -> int | None:
    """The number of batches in a pass, if it is known beforehand."""
    sampler = iterator._index_sampler
    is_sized = isinstance(getattr(sampler, "sampler", sampler), Sized)
    return len(sampler) if is_sized and isinstance(sampler, Sized) else None
