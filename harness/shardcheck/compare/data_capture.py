"""Keeps the data that each rank reads, and works out which ranks have read the same."""

import hashlib
import pickle
import random
from collections import Counter, deque
from functools import cache
from typing import Any

import numpy
import torch

from shardcheck.compare.data import (
    DRAW,
    ENTRY,
    LOADER,
    NOISE,
    UPLOAD,
    CapturedValue,
    DataHooks,
    Source,
    Stack,
)
from shardcheck.compat import tensors
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.oracle.tensors import checksum
from shardcheck.scripts.loaders import END
from shardcheck.scripts.session import Session
from shardcheck.scripts.store import Store

_MOST_BYTES = 2**32
"""A rank keeps no more than this, as an evaluation may read much before step 1."""
_MOST_UNDER_NO_GRAD = 64
_STEPS_AHEAD = 1
"""A loader may fetch a batch so many steps before the one that trains on it."""
_Taken = dict[Source, list[CapturedValue]]
_Recent = tuple[Source, int, CapturedValue, Any]


class DataCapture(DataHooks):
    """Keeps what a rank reads, for the reference."""

    def __init__(self, recorder: StepRecorder, session: Session, store: Store) -> None:
        super().__init__(recorder, session)
        self._store, self._room = store, _MOST_BYTES
        self.taken: _Taken = {}
        self._recent: deque[list[_Recent]] = deque(maxlen=_STEPS_AHEAD + 1)
        """Past the first steps: what has been read since each of the last ones."""
        self._last_step = 0

    def pass_over(self, step: int) -> None:
        """What is read from now on is kept only if a step that is compared follows soon."""
        if step > self._last_step:
            self._last_step = step
            self._recent.append([])

    def keep_recent(self) -> None:
        for source, at, read, value in (each for since in self._recent for each in since):
            self.taken[source][at] = self._filled(read, value)
        self._recent.clear()

    def _take(self, source: Source, stack: Stack, value: Any) -> Any:
        if tensors.in_backward():
            return value
        taken = self.taken.setdefault(source, [])
        read = CapturedValue(stack, "", None, _generators())
        if source.kind == NOISE:
            read = read._replace(samples=self._samples_of(value))
        elif source.kind == LOADER:
            read = read._replace(size=self._batch_size)
        if value is END or not (self._recent or self._room < 0):
            taken.append(self._filled(read, value))
            return value
        # A script may fetch its training batch under `no_grad`, but an evaluation fetches many.
        if self._recent and (
            torch.is_grad_enabled() or len(self._recent[-1]) < _MOST_UNDER_NO_GRAD
        ):
            self._recent[-1].append((source, len(taken), read, value))
        is_needed = torch.is_grad_enabled() and not self._recent
        taken.append(self._filled(read, value) if is_needed else _passed_over(stack))
        return value

    def _filled(self, read: CapturedValue, value: Any) -> CapturedValue:
        held = list(tensors_in(value))
        self._room -= sum(tensor.numel() * tensor.itemsize for tensor in held)
        try:
            data, is_bare = b"" if value is END else self._store.dumps(value), False
        except (pickle.PicklingError, TypeError, AttributeError):
            data, is_bare = self._store.dumps(held), True
        if read.samples is not None:  # Ranks with one seed draw the same noise for other samples.
            read = read._replace(samples=read.samples.cpu())
            held += tensors_in(read.samples)
        digest = checksum(*held) if held else hashlib.sha256(data).hexdigest()
        return read._replace(digest=digest, value=data, is_bare=is_bare)


def _generators() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state()


@cache
def _passed_over(stack: Stack) -> CapturedValue:
    return CapturedValue(stack, "", None, _generators())


class CapturedData:
    """All ranks' data, by source, in the order of the ranks that first have each share."""

    def __init__(self, ranks: dict[int, _Taken]) -> None:
        first = next(iter(ranks.values()), {})
        ranks = {rank: _with_stacks_of(first, own) for rank, own in ranks.items()}
        ranks = _with_first_ranks_loaders(ranks)
        self.of: dict[Source, list[list[CapturedValue]]] = {}
        self.skipped: set[Stack] = set()
        """The call stacks at which the reference keeps its own data.

        Only some ranks came by them, as to evaluate, or all ranks read the same there.
        """
        self.of_rank = dict.fromkeys(ranks, 0)
        kinds = {source.kind for own in ranks.values() for source in own}
        main = [LOADER] if LOADER in kinds else [UPLOAD, DRAW, ENTRY]
        self.has_loader, self.count = LOADER in kinds, 1
        by_rank: dict[Source, dict[int, int]] = {}
        for source in dict.fromkeys(source for own in ranks.values() for source in own):
            holders = {rank: own[source] for rank, own in ranks.items() if source in own}
            stacks = [{each.stack for each in own} for own in holders.values()]
            if source.kind != LOADER:
                self.skipped |= set.union(*stacks) - set.intersection(*stacks)
            if source.kind == UPLOAD:
                self.skipped |= _stacks_with_one_share(list(holders.values()))
            holders = {
                r: [t for t in own if t.stack not in self.skipped] for r, own in holders.items()
            }
            length = min(map(len, holders.values()))
            digests = {rank: tuple(t.digest for t in own[:length]) for rank, own in holders.items()}
            distinct = list(dict.fromkeys(digests.values()))
            self.of[source] = [
                next(holders[r] for r in holders if digests[r] == d) for d in distinct
            ]
            if source.kind in main and len(distinct) > self.count:
                self.count = len(distinct)
                self.of_rank |= {rank: distinct.index(digest) for rank, digest in digests.items()}
            if len(holders) == len(ranks):
                by_rank[source] = {rank: distinct.index(each) for rank, each in digests.items()}
        self.places = {
            source: {self.of_rank[rank]: at for rank, at in reversed(own.items())}
            for source, own in by_rank.items()
        }
        """For each source, which of its shares goes with each share of the main one."""


def _stacks_with_one_share(ranks: list[list[CapturedValue]]) -> set[Stack]:
    """One helper may upload whole batches for training, and each rank's part for evaluation."""
    pairs = [pair for own in ranks[1:] for pair in zip(ranks[0], own, strict=False)]
    differing = {each.stack for a, b in pairs if a.digest != b.digest for each in (a, b)}
    return {each.stack for each in ranks[0]} - differing if differing else set()


def _with_stacks_of(first: _Taken, own: _Taken) -> _Taken:
    """Gives a rank the first rank's call stacks, where the two differ only in a branch.

    A script may call its training loop once under `if rank == 0`, and once under `else`.
    """
    theirs, ours = (
        dict.fromkeys(each.stack for taken in rank.values() for each in taken)
        for rank in (first, own)
    )
    unmatched, twins = [stack for stack in theirs if stack not in ours], {}
    for stack in (stack for stack in ours if stack not in theirs):
        if twin := next((each for each in unmatched if each.route == stack.route), None):
            twins[stack] = twin
            unmatched.remove(twin)
    if not twins:  # A copy would give each skipped step a value of its own.
        return own
    return {
        source: [each._replace(stack=twins.get(each.stack, each.stack)) for each in taken]
        for source, taken in own.items()
    }


def _with_first_ranks_loaders(ranks: dict[int, _Taken]) -> dict[int, _Taken]:
    """Loaders are numbered as they are first used, and some ranks may use more."""

    def places(own: _Taken) -> dict[Source, tuple[Stack, int]]:
        seen, found = Counter[Stack](), {}
        for source in (source for source in own if source.kind == LOADER):
            seen[stack := own[source][0].stack] += 1
            found[source] = stack, seen[stack]
        return found

    numbers = {place: source for source, place in places(next(iter(ranks.values()), {})).items()}
    renamed = {
        rank: {s: numbers.get(p, Source(LOADER, (s.place, rank))) for s, p in places(own).items()}
        for rank, own in ranks.items()
    }
    return {
        r: {renamed[r].get(s, s): taken for s, taken in own.items()} for r, own in ranks.items()
    }
