"""A `DataLoader` has no hook, and its iterators are private classes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.data import IterableDataset, dataloader


def on_batch_of_a_stream(note: Callable[[Any, int, Any], object]) -> None:
    """From now on it gets the iterator, its number of workers, and each batch that they made."""
    kind: Any = dataloader._MultiProcessingDataLoaderIter

    @wraps(original := kind.__next__)
    def fetch(iterator: Any) -> Any:
        batch = original(iterator)
        if isinstance(iterator._dataset, IterableDataset):
            note(iterator, iterator._num_workers, batch)
        return batch

    kind.__next__ = fetch
