"""Mistakes of a training loop that every rank makes alike, so that no comparison shows them."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from shardcheck.compat import loaders, patches
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.tensors import checksum
from shardcheck.scripts.models import Held


class Clearing:
    """Whether one parameter's gradient survives from a step to the end of the next."""

    def __init__(self, held: Held) -> None:
        assert held.tensor.grad is not None
        self._held, self._gradient = held, weakref.ref(held.tensor.grad)
        self._norm, self._norms_since = self._current_norm(), list[float]()
        self._was_added_to = False
        self._hook = held.tensor.register_post_accumulate_grad_hook(self._note_addition)

    def _current_norm(self) -> float:
        gradient = self._held.tensor.grad
        if gradient is None or gradient is not self._gradient():
            return 0.0
        return float(shards.local(gradient).to_dense().norm())

    def _note_addition(self, _: torch.Tensor) -> None:
        self._was_added_to = True

    def follow(self, output: Any) -> None:
        """A script may clear at any time before a backward, so look as each one starts."""
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(lambda _: self._norms_since.append(self._current_norm()))

    def faults(self) -> Iterator[Difference]:
        self._hook.remove()
        norms = [*self._norms_since, self._current_norm()]
        if self._was_added_to and len(norms) > 1 and norms[0] == self._norm and all(norms):
            text = f"the gradient of {self._held.name} still holds the last step's"
            yield Difference("uncleared", f"{text}, to which backward has added")


def watch_epochs(current_step: Callable[[], int], fail: Callable[[Difference], object]) -> None:
    """Only passes over which the model trains count: evaluation may well repeat its order."""
    trained_on = weakref.WeakKeyDictionary[DistributedSampler[Any], int]()

    def following(sampler: DistributedSampler[Any], indices: Iterator[Any]) -> Iterator[Any]:
        start, order = current_step(), sampler.seed + sampler.epoch
        for index in indices:
            if trained_on.get(sampler) == order and current_step() > start:
                text = "this epoch has the order of the last one"
                fail(Difference("same order", f"{text}, though the DistributedSampler shuffles"))
            yield index
        if current_step() > start + 1:
            trained_on[sampler] = order

    def iterate(original: Any, sampler: DistributedSampler[Any]) -> Iterator[Any]:
        is_stock = sampler.shuffle and type(sampler).__iter__ is DistributedSampler.__iter__
        return following(sampler, original(sampler)) if is_stock else original(sampler)

    patches.wrap(Reason.DATA, DistributedSampler, "__iter__", iterate)


def watch_workers(fail: Callable[[Difference], object]) -> None:
    """Workers take turns. A stream that never changes, as a benchmark's, is no fault."""
    digests = weakref.WeakKeyDictionary[Any, list[str]]()

    def note(iterator: Any, workers: int, batch: Any) -> None:
        if workers > 1 and len(seen := digests.setdefault(iterator, [])) < 2 * workers:
            seen.append(checksum(*tensors_in(batch)))
            turns = {*seen[:workers]}, {*seen[workers:]}
            if len(seen) == 2 * workers and len({*seen}) == 2 and max(map(len, turns)) == 1:
                text = f"the {workers} workers of a DataLoader give the same batches"
                fail(Difference("same workers", f"{text}, so each is read {workers} times"))

    loaders.on_batch_of_a_stream(note)
