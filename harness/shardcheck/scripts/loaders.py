"""The one tap on a script's data loaders. Whoever needs their batches subscribes to it."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from shardcheck.compat import loaders

END = StopIteration
"""Stands for a batch at the end of a pass."""


@dataclass(eq=False)
class LoaderPass:
    """One pass over a `DataLoader`."""

    number: int
    """The iterator's number, in the order of first use. Persistent workers use one again."""
    dataset: Any
    sampler: Any
    batch_size: int
    stream_workers: int
    """How many workers read it, if it is an `IterableDataset`."""
    length: int | None
    batches: int = 0
    drawn: deque[Any] = field(default_factory=deque)
    """The indices of the batches that workers are preparing."""


@dataclass
class Batch:
    """What a loader is about to give. A subscriber may replace its `value`."""

    source: LoaderPass
    value: Any
    indices: list[int]
    """The samples' indices in the dataset. This is empty if they are not numbered."""


class LoaderTap:
    """Sees no loader that a dataset runs inside itself, and none in a worker."""

    def __init__(self) -> None:
        self.subscribers: list[Callable[[Batch], object]] = []
        self._passes = weakref.WeakKeyDictionary[Any, LoaderPass]()
        self._numbers, self._pid, self._fetching = count(), os.getpid(), set[int]()
        loaders.around_indices(self._draw)
        loaders.around_batches(self._fetch)

    @property
    def is_fetching(self) -> bool:
        """Whether the calling code is a dataset's, so that what it draws ends up in a batch."""
        return threading.get_ident() in self._fetching or os.getpid() != self._pid

    def _pass_of(self, iterator: Any, number: int = -1) -> LoaderPass:
        if iterator not in self._passes:
            workers = loaders.workers_of_a_stream(iterator)
            source, length = loaders.source_of(iterator), loaders.length_of(iterator)
            self._passes[iterator] = LoaderPass(number, *source, workers, length)
        return self._passes[iterator]

    def _draw(self, draw: Callable[[Any], Any], iterator: Any) -> Any:
        self._pass_of(iterator).drawn.append(indices := draw(iterator))
        return indices

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_fetching:
            return fetch(iterator)
        self._fetching.add(thread := threading.get_ident())
        try:
            value = fetch(iterator)
        except StopIteration:
            value = END
        finally:
            self._fetching.discard(thread)
        source, drawn = self._pass_of(iterator), None
        source.number = next(self._numbers) if source.number < 0 else source.number
        if value is END:
            del self._passes[iterator]
            self._pass_of(iterator, source.number)
        else:
            source.batches, drawn = source.batches + 1, source.drawn and source.drawn.popleft()
        indices = drawn if isinstance(drawn, list) else [drawn]
        batch = Batch(source, value, [index for index in indices if type(index) is int])
        for subscriber in self.subscribers:
            subscriber(batch)
        if batch.value is END:
            raise StopIteration
        return batch.value
