"""What a rank reads for each step: its models' inputs, and their places in a loader."""

import zlib

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from shardcheck.oracle import shards
from shardcheck.oracle.tensors import checksum
from shardcheck.protocol.resume import BatchDigest
from shardcheck.scripts.loaders import END, Batch, LoaderTap

_MOST_ROWS = 4096
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class InputRecorder:
    """A loader's last batch before a step is that step's, or as far ahead of it in any run."""

    def __init__(self, loaders: LoaderTap) -> None:
        self._loaded: BatchDigest | None = None
        self._inputs: list[tuple[str, torch.Tensor]] = []
        loaders.subscribers.append(self._note_batch)

    def _note_batch(self, batch: Batch) -> None:
        if batch.value is not END:
            sampler = batch.source.sampler
            self._loaded = BatchDigest(
                indices=batch.indices[:_MOST_ROWS],
                place=batch.source.batches,
                is_drawn=type(sampler) in _SHUFFLERS and sampler.generator is None,
            )

    def take(self, stream: str, data: torch.Tensor) -> None:
        self._inputs.append((stream, shards.local(data).clone()))

    def batch(self, has_drawn: bool) -> BatchDigest:
        """Returns the digest of what the step has read so far.

        With no loader, it is drawn if a generator moved before the step.
        """
        batch, self._loaded = self._loaded or BatchDigest(is_drawn=has_drawn), None
        inputs, self._inputs = self._inputs, []
        batch.digests = [checksum(data) for _, data in inputs]
        first = (data.cpu() for stream, data in inputs if stream == inputs[0][0])
        rows = (row for data in first for row in data.reshape(len(data), -1)[:_MOST_ROWS])
        batch.rows = [zlib.crc32(row.contiguous().view(torch.uint8).numpy()) for row in rows]
        return batch
