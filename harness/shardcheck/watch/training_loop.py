"""Mistakes of a training loop that every rank makes alike, so that no comparison shows them."""

import math
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.tensors import checksum
from shardcheck.protocol.scripts import Epoch
from shardcheck.scripts.loaders import END, Batch, LoaderPass, LoaderTap
from shardcheck.scripts.models import LocalParameter
from shardcheck.world.journal import caller

_MOST_SAMPLES, _DIGEST = 2**21, 1024
"""The most samples of a dataset whose epoch is followed, and the elements that identify one."""


class ZeroGradCheck:
    """Whether one parameter's gradient survives from a step to the end of the next."""

    def __init__(self, param: LocalParameter) -> None:
        assert param.tensor.grad is not None
        self._param, self._gradient = param, weakref.ref(param.tensor.grad)
        self._norms, self._was_added_to = [self._current_norm()], False
        self._hook = param.tensor.register_post_accumulate_grad_hook(self._note_addition)

    def _current_norm(self) -> torch.Tensor:
        gradient = self._param.tensor.grad
        if gradient is None or gradient is not self._gradient():
            return torch.zeros((), device="cpu")
        return shards.local(gradient).to_dense().norm()

    def _note_addition(self, _: torch.Tensor) -> None:
        self._was_added_to = True

    def follow(self, output: Any) -> None:
        """A script may clear at any time before a backward, so look as each one starts."""
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(lambda _: self._norms.append(self._current_norm()))

    def faults(self, fetch: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[Difference]:
        """Returns the faults, as an iterator to be read once what is fetched has arrived."""
        self._hook.remove()
        return self._judge(list(map(fetch, (*self._norms, self._current_norm()))))

    def _judge(self, norms: list[torch.Tensor]) -> Iterator[Difference]:
        if self._was_added_to and len(norms) > 2 and norms[0] == norms[1] and all(norms):
            text = f"the gradient of {self._param.name} still holds the last step's"
            yield Difference(Kind.UNCLEARED, f"{text}, to which backward has added")


def watch_order(
    loaders: LoaderTap, current_step: Callable[[], int], fail: Callable[[Difference], object]
) -> None:
    """Checks that a `DistributedSampler` which shuffles gets a new epoch for each pass.

    Only passes over which the model trains count: evaluation may well repeat its order.
    """
    trained_on = weakref.WeakKeyDictionary[DistributedSampler[Any], int]()
    starts = weakref.WeakKeyDictionary[LoaderPass, tuple[int, int]]()

    def take(batch: Batch) -> None:
        sampler = batch.source.sampler
        if not (_is_stock(sampler) and sampler.shuffle):
            return
        start, order = starts.setdefault(
            batch.source, (current_step(), sampler.seed + sampler.epoch)
        )
        if trained_on.get(sampler) == order and current_step() > start:
            text = "this epoch has the order of the last one"
            fail(Difference(Kind.SAME_ORDER, f"{text}, though the DistributedSampler shuffles"))
        if batch.value is END and current_step() > start + 1:
            trained_on[sampler] = order

    loaders.subscribers.append(take)


def watch_epochs(current_step: Callable[[], int], send: Callable[[Epoch], object]) -> None:
    """Reports the indices that a `DistributedSampler` gives this rank in its first epoch."""
    reported = weakref.WeakSet[DistributedSampler[Any]]()

    def following(sampler: DistributedSampler[Any], indices: list[int]) -> Iterator[Any]:
        start, where = current_step(), caller()
        for index in indices:
            if current_step() > start and sampler not in reported and len(indices) <= _MOST_SAMPLES:
                reported.add(sampler)
                send(Epoch(where, len(sampler.dataset), 1, True, indices, [0.0] * len(indices)))  # type: ignore[arg-type]
            yield index

    def iterate(original: Any, sampler: DistributedSampler[Any]) -> Iterator[Any]:
        return (
            following(sampler, list(original(sampler))) if _is_stock(sampler) else original(sampler)
        )

    patches.wrap(Reason.DATA, DistributedSampler, "__iter__", iterate)


def _is_stock(sampler: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__


def watch_workers(loaders: LoaderTap, fail: Callable[[Difference], object]) -> None:
    """Workers take turns. A stream that never changes, as a benchmark's, is no fault."""
    digests = weakref.WeakKeyDictionary[LoaderPass, list[str]]()

    def note(batch: Batch) -> None:
        workers = batch.source.stream_workers if batch.value is not END else 0
        if workers > 1 and len(seen := digests.setdefault(batch.source, [])) < 2 * workers:
            seen.append(checksum(*tensors_in(batch.value)))
            turns = {*seen[:workers]}, {*seen[workers:]}
            if len(seen) == 2 * workers and len({*seen}) == 2 and max(map(len, turns)) == 1:
                text = f"the {workers} workers of a DataLoader give the same batches"
                fail(Difference(Kind.SAME_WORKERS, f"{text}, so each is read {workers} times"))

    loaders.subscribers.append(note)


def watch_samples(
    loaders: LoaderTap, current_step: Callable[[], int], send: Callable[[Epoch], object]
) -> None:
    """Reports the first whole pass of a loader with another sampler, if the model trained on it."""
    passes, datasets = weakref.WeakKeyDictionary[LoaderPass, list[Any]](), set[int]()

    def note(batch: Batch) -> None:
        source, dataset = batch.source, batch.source.dataset
        if batch.value is END:
            indices, digests, start = passes.pop(source, ([], [], math.inf))
            if current_step() > start + 1 and len(indices) == len(digests):
                datasets.add(id(dataset))
                send(Epoch(caller(), len(dataset), source.batch_size, False, indices, digests))
        elif batch.indices and is_followed(source):
            indices, digests, _ = passes.setdefault(source, [[], [], current_step()])
            indices += batch.indices
            first = next(tensors_in(batch.value), None)
            if first is not None and first.is_cpu and first.ndim and first.numel():
                digests += first.reshape(len(first), -1)[:, :_DIGEST].sum(1).real.tolist()

    def is_followed(source: LoaderPass) -> bool:
        is_small = isinstance(source.dataset, Sized) and len(source.dataset) <= _MOST_SAMPLES
        return is_small and not (id(source.dataset) in datasets or _is_stock(source.sampler))

    loaders.subscribers.append(note)
