"""A `DataLoader` has no hook, and its iterators are private classes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils.data import IterableDataset, dataloader

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


def on_batch_of_a_stream(note: Callable[[Any, int, Any], object]) -> ExitStack:
    """From now on it gets the iterator, its number of workers, and each batch that they made."""

    def fetch(original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        if isinstance(iterator._dataset, IterableDataset):
            note(iterator, iterator._num_workers, batch)
        return batch

    return patches.wrap(Reason.DATA, dataloader._MultiProcessingDataLoaderIter, "__next__", fetch)
