"""What a rank reads for each step: its models' inputs, and their places in a loader."""

import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from shardcheck.compat import loaders
from shardcheck.oracle import shards
from shardcheck.oracle.tensors import checksum
from shardcheck.protocol.resume import BatchDigest

_MOST_ROWS = 4096
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class InputRecorder:
    """A loader's last batch before a step is that step's, or as far ahead of it in any run."""

    def __init__(self) -> None:
        self._ahead = weakref.WeakKeyDictionary[Any, deque[Any]]()
        self._given = weakref.WeakKeyDictionary[Any, int]()
        self._loaded: BatchDigest | None = None
        self._inputs: list[tuple[str, torch.Tensor]] = []
        loaders.around_indices(self._note_indices)
        loaders.around_batches(self._note_batch)

    def _note_indices(self, draw: Callable[[Any], Any], iterator: Any) -> Any:
        self._ahead.setdefault(iterator, deque()).append(indices := draw(iterator))
        return indices

    def _note_batch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        try:
            batch = fetch(iterator)
        except StopIteration:
            self._given.pop(iterator, None)  # Persistent workers use it again.
            raise
        self._given[iterator] = place = self._given.get(iterator, 0) + 1
        indices = ahead.popleft() if (ahead := self._ahead.get(iterator)) else None
        indices = indices if isinstance(indices, list) else [indices]
        sampler = loaders.source_of(iterator)[1]
        self._loaded = BatchDigest(
            indices=[each for each in indices[:_MOST_ROWS] if type(each) is int],
            place=place,
            is_drawn=type(sampler) in _SHUFFLERS and sampler.generator is None,
        )
        return batch

    def take(self, stream: str, data: torch.Tensor) -> None:
        self._inputs.append((stream, shards.local(data).clone()))

    def batch(self, has_drawn: bool) -> BatchDigest:
        """Of the step so far. With no loader, it is drawn if a generator moved before the step."""
        batch, self._loaded = self._loaded or BatchDigest(is_drawn=has_drawn), None
        inputs, self._inputs = self._inputs, []
        if inputs:
            batch.digest = checksum(*(data for _, data in inputs))
            batch.opening = checksum(inputs[0][1])
            first = (data.cpu() for stream, data in inputs if stream == inputs[0][0])
            rows = (row for data in first for row in data.reshape(len(data), -1)[:_MOST_ROWS])
            batch.rows = [zlib.crc32(row.contiguous().view(torch.uint8).numpy()) for row in rows]
        return batch
