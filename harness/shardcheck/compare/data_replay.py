"""Gives the reference the data that the ranks read, in the place of its own."""

import pickle
import random
from collections import Counter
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
    SourceKind,
    Stack,
)
from shardcheck.compare.data_capture import CapturedData
from shardcheck.compare.joining import CannotJoin, join
from shardcheck.compat import tensors
from shardcheck.oracle.locating import nearest_samples
from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.oracle.tensors import checksum
from shardcheck.scripts.loaders import END
from shardcheck.scripts.session import Session


class DataReplay(DataHooks):
    """Gives the reference the `chosen` ranks' data, joined or one after another."""

    def __init__(
        self,
        recorder: StepRecorder,
        session: Session,
        shares: CapturedData,
        chosen: list[int],
        in_turn: bool,
    ) -> None:
        super().__init__(recorder, session)
        self._shares, self._chosen, self._in_turn = shares, chosen, in_turn
        self._counts, self._given = Counter[Source](), dict[str, torch.Tensor]()
        self.has_grown = self.has_shrunk = self.has_padded = self.has_ended = False
        """Whether a batch was larger or smaller than the script's own, was padded, or ran out."""
        self.unmet = False
        """Whether noise was drawn that the ranks have nothing to match."""

    def _take(self, source: Source, stack: Stack, value: Any) -> Any:
        kind = source.kind
        if kind == NOISE and tensors.in_backward():  # A recomputation draws its own again.
            return self._given.get(checksum(value), value)
        given = value if stack in self._shares.skipped else self._choose(kind, source, value)
        if kind == NOISE:
            self._given[checksum(value)] = given
        return given

    def _choose(self, kind: SourceKind, source: Source, own: Any) -> Any:
        shares, chosen, number = self._shares.of.get(source, []), self._chosen, self._counts[source]
        self._counts[source] += 1
        if self._in_turn and (len(shares) > 1 or kind == NOISE):
            number, chosen = number // len(chosen), [chosen[number % len(chosen)]]
        places = self._shares.places.get(source, {})
        held = [shares[places.get(at, at % len(shares))] for at in chosen if shares]
        taken = [each[number] for each in held if number < len(each)]
        taken = [each for each in taken if each.value is not None]
        if len(taken) < len(chosen):
            self.unmet |= kind == NOISE and torch.is_grad_enabled()
            return own
        # What all ranks read alike is kept with the first rank's generators, and not this share's.
        if kind == LOADER or (kind == UPLOAD and len(shares) == self._shares.count):
            random.setstate(taken[0].generators[0])
            numpy.random.set_state(taken[0].generators[1])
            torch.set_rng_state(taken[0].generators[2])
        if not all(each.value for each in taken):
            self.has_ended = True
            return END
        # What is uploaded from a loader's batch was given already, and the script may split that.
        is_derived = self._shares.has_loader and (len(self._chosen) > 1 or self._shares.count == 1)
        if kind == UPLOAD and (len(shares) == 1 or is_derived):
            return own
        values = [map_tensors(torch.clone, pickle.loads(each.value or b"")) for each in taken]
        if any(each.is_bare for each in taken):
            values = [self._in_place_of(own, list(tensors_in(each))) for each in values]
        if kind not in (LOADER, ENTRY):
            given = self._fitted(
                kind, own, values, is_repeated=len(shares[0]) > 1, differ=len(shares) > 1
            )
            return self._by_sample(given, taken) if kind == NOISE and given is not own else given
        self.has_padded |= (
            len({tuple(t.shape[1:] for t in tensors_in(each)) for each in values}) > 1
        )
        taken, values = (taken, values) if len(shares) > 1 else (taken[:1], values[:1])
        try:
            given = join(values)
        except CannotJoin as error:
            return self._reporter.refuse(f"the ranks' batches cannot be joined: {error}")
        ours, theirs = (next(tensors_in(each), None) for each in (own, given))
        if ours is None or theirs is None or not (ours.ndim and theirs.ndim):
            return given
        sizes = sum(each.size for each in taken), self._batch_size
        size, own_size = sizes if kind == LOADER and all(sizes) else (len(theirs), len(ours))
        self.has_grown |= size > own_size
        self.has_shrunk |= 2 * size <= own_size
        return given if ours.is_cpu else map_tensors(lambda each: each.to(ours.device), given)

    def _by_sample(self, noise: torch.Tensor, parts: list[CapturedValue]) -> torch.Tensor:
        """Gives each sample its own row of the joined noise.

        A model may stack several views of its batch, and the ranks' samples then alternate.
        """
        ours, theirs = self._samples_of(noise), [part.samples for part in parts]
        if ours is None or any(each is None or each.size(1) != ours.size(1) for each in theirs):
            return noise
        order = nearest_samples(ours.cpu(), torch.cat(theirs))  # type: ignore[arg-type]
        is_an_order = order is not None and order.sort().values.tolist() == [*range(len(noise))]
        return noise[order] if is_an_order else noise

    def _in_place_of(self, own: Any, theirs: list[torch.Tensor]) -> Any:
        if not theirs or len(theirs) != len(list(tensors_in(own))):
            self._reporter.refuse(f"a batch of the type {type(own).__name__} cannot be pickled")
        self._reporter.changed(
            "the reference got only the tensors of a batch that cannot be pickled"
        )
        return map_tensors(lambda _: theirs.pop(0), own)

    def _fitted(
        self,
        kind: SourceKind,
        own: torch.Tensor,
        parts: list[torch.Tensor],
        is_repeated: bool,
        differ: bool,
    ) -> torch.Tensor:
        """A lone tensor may be no batch, so its shape decides."""
        options = [] if differ and len(parts) > 1 else parts[:1]
        if own.ndim and len({part.shape[1:] for part in parts}) == 1 and parts[0].ndim:
            whole = torch.cat(parts)
            # What is split once, such as a dataset, is the reference's own already.
            options += [whole] if is_repeated or kind != UPLOAD else []
            is_batch = kind == UPLOAD or (kind == DRAW and differ and not self._shares.has_loader)
            if is_batch and own.shape == parts[0].shape and len(parts) > 1:
                self.has_grown = True
                return whole.to(own.device, own.dtype)
        for option in options:
            if option.shape == own.shape or (kind == UPLOAD and len(parts) == 1 and is_repeated):
                self.has_shrunk |= (
                    2 * len(option) <= len(own) if own.ndim and option.ndim else False
                )
                return option.to(own.device, own.dtype)
        self.unmet |= kind == NOISE and torch.is_grad_enabled()
        return own
