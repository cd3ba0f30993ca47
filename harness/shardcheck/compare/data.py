"""The data that a script's ranks read, and how its reference is given the same.

Data is taken where it leaves a loader, where a host tensor is uploaded, and where it is drawn. Each
such place is a *source*. Ranks that got the same from a source have one *share* of it.
"""

import hashlib
import os
import pickle
import random
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from shardcheck.compare.joining import CannotJoin, join
from shardcheck.compare.store import Store
from shardcheck.compat import loaders, patches, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.oracle.tensors import checksum

LOADER, UPLOAD, DRAW, NOISE, ENTRY = "loader", "upload", "draw", "noise", "entry"
"""The kinds of source. Noise is drawn inside the model, and an entry is an input of the model."""
_MOST_ELEMENTS, _MOST_BYTES = 2**26, 2**32
"""Of one tensor, and of all that a rank keeps, as an evaluation may read much before step 1."""
_OURS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class CapturedValue(NamedTuple):
    """One batch, random draw or upload, as a rank got it."""

    stack: str
    digest: str
    value: bytes
    """Pickled. Empty at a loader's end."""
    generators: tuple[Any, Any, torch.Tensor]
    """Python's, numpy's and torch's, just after."""


class DataHooks:
    """Passes all that the script reads through `_take`."""

    def __init__(self, recorder: StepRecorder) -> None:
        self._recorder, self._pid, self._is_busy = recorder, os.getpid(), False
        self._iterators, self._numbers = weakref.WeakKeyDictionary[Any, int](), count()
        loaders.around_batches(self._load)
        for name in ("to", "cuda"):
            patches.wrap(Reason.DATA, torch.Tensor, name, self._upload)
        recorder.on_draw = self._draw

    def _take(self, source: str, stack: str, value: Any) -> Any:
        raise NotImplementedError

    def _pass(self, kind: str, value: Any, name: object = None) -> Any:
        frames = [f for f, _ in traceback.walk_stack(sys._getframe())]
        if kind != LOADER and any(map(_is_building, frames)):
            return value
        own = [f for f in frames if not f.f_code.co_filename.startswith(_OURS)]
        lines = [f"{frame.f_code.co_filename}:{frame.f_lasti}" for frame in own]
        place = name if kind in (LOADER, ENTRY) else f"{lines[:1]} {torch.is_grad_enabled()} {name}"
        self._is_busy = True
        try:
            with tensors.outside_modes():
                return self._take(
                    f"{kind} {place}", hashlib.sha256(str(lines).encode()).hexdigest(), value
                )
        finally:
            self._is_busy = False

    def _is_off(self) -> bool:
        return self._is_busy or os.getpid() != self._pid or torch.compiler.is_compiling()

    def _load(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if self._is_off():
            return fetch(iterator)
        self._is_busy = True  # What the dataset draws is in the batch.
        try:
            batch = fetch(iterator)
        except StopIteration:
            batch = StopIteration
        finally:
            self._is_busy = False
        if iterator not in self._iterators:
            self._iterators[iterator] = next(self._numbers)
        if (batch := self._pass(LOADER, batch, self._iterators[iterator])) is StopIteration:
            raise StopIteration
        return batch

    def _upload(
        self, move: Callable[..., Any], tensor: torch.Tensor, *args: Any, **options: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return move(tensor, *args, **options)
        target = (*args, options.get("device", "cuda" if not options.get("dtype") else None))[0]
        if not self._is_off() and isinstance(target, str | int | torch.device) and _is_data(tensor):
            is_the_scripts = not _first_caller().startswith(_OURS[0])
            if (
                tensor.is_cpu
                and is_the_scripts
                and self._recorder.running is None
                and not tensors.in_backward()
            ):
                tensor = self._pass(UPLOAD, tensor)
        was_busy, self._is_busy = self._is_busy, True  # `cuda` may be made of `to`.
        try:
            return move(tensor, *args, **options)
        finally:
            self._is_busy = was_busy

    def _draw(self, name: str, drawn: torch.Tensor) -> torch.Tensor:
        if (
            self._is_off()
            or type(drawn) is not torch.Tensor
            or drawn.is_meta
            or drawn.numel() > _MOST_ELEMENTS
        ):
            return drawn
        is_noise = tensors.in_backward() or self._recorder.running is not None
        given = self._pass(NOISE if is_noise else DRAW, drawn.detach(), self._recorder.running)
        if given.shape != drawn.shape:
            return given.requires_grad_(drawn.requires_grad)  # type: ignore[no-any-return]
        drawn.detach().copy_(given)
        return drawn

    def enter(self, args: tuple[Any, ...], name: str) -> Any:
        return self._pass(ENTRY, args, name) if all(map(_is_data, args)) and args else args


def _is_data(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    return is_plain and not value.requires_grad and 1 < value.numel() <= _MOST_ELEMENTS


def _is_building(frame: Any) -> bool:
    name = frame.f_code.co_name
    return name == "__init__" and issubclass(type(frame.f_locals.get("self")), nn.Module)


def _first_caller() -> str:
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((path for path in paths if not path.startswith(_OURS[1])), "")


class DataCapture(DataHooks):
    """Keeps what a rank reads, for the reference."""

    def __init__(self, recorder: StepRecorder, store: Store) -> None:
        super().__init__(recorder)
        self._store, self._room = store, _MOST_BYTES
        self.taken: dict[str, list[CapturedValue]] = {}

    def _take(self, source: str, stack: str, value: Any) -> Any:
        if tensors.in_backward() or (self._room < 0 and not torch.is_grad_enabled()):
            return value
        held = list(tensors_in(value))
        self._room -= sum(tensor.numel() * tensor.itemsize for tensor in held)
        with suppress(
            pickle.PicklingError, TypeError, AttributeError
        ):  # The reference keeps its own.
            data = b"" if value is StopIteration else self._store.dumps(value)
            digest = checksum(*held) if held else hashlib.sha256(data).hexdigest()
            generators = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
            self.taken.setdefault(source, []).append(CapturedValue(stack, digest, data, generators))
        return value


class CapturedData:
    """All ranks' data, by source, in the order of the ranks that first have each share."""

    def __init__(self, ranks: dict[int, dict[str, list[CapturedValue]]]) -> None:
        ranks = _with_first_ranks_loaders(ranks)
        self.of: dict[str, list[list[CapturedValue]]] = {}
        self.skipped: set[str] = set()
        """The stacks that only some ranks came by, as to evaluate."""
        self.of_rank = dict.fromkeys(ranks, 0)
        kinds = {source.split()[0] for own in ranks.values() for source in own}
        main = [LOADER] if LOADER in kinds else [UPLOAD, DRAW, ENTRY]
        self.has_loader, self.count = LOADER in kinds, 1
        for source in dict.fromkeys(source for own in ranks.values() for source in own):
            holders = {rank: own[source] for rank, own in ranks.items() if source in own}
            stacks = [{each.stack for each in own} for own in holders.values()]
            if not source.startswith(LOADER):
                self.skipped |= set.union(*stacks) - set.intersection(*stacks)
            holders = {
                r: [t for t in own if t.stack not in self.skipped] for r, own in holders.items()
            }
            length = min(map(len, holders.values()))
            digests = {rank: tuple(t.digest for t in own[:length]) for rank, own in holders.items()}
            distinct = list(dict.fromkeys(digests.values()))
            self.of[source] = [
                next(holders[r] for r in holders if digests[r] == d) for d in distinct
            ]
            if source.split()[0] in main and len(distinct) > self.count:
                self.count = len(distinct)
                self.of_rank |= {rank: distinct.index(digest) for rank, digest in digests.items()}


def _with_first_ranks_loaders(
    ranks: dict[int, dict[str, list[CapturedValue]]],
) -> dict[int, dict[str, list[CapturedValue]]]:
    """Loaders are numbered as they are first used, and some ranks may use more."""

    def places(own: dict[str, list[CapturedValue]]) -> dict[str, tuple[str, int]]:
        seen, found = Counter[str](), {}
        for source in (source for source in own if source.startswith(LOADER)):
            seen[stack := own[source][0].stack] += 1
            found[source] = stack, seen[stack]
        return found

    numbers = {place: source for source, place in places(next(iter(ranks.values()), {})).items()}
    renamed = {
        rank: {s: numbers.get(p, f"{s} {rank}") for s, p in places(own).items()}
        for rank, own in ranks.items()
    }
    return {
        r: {renamed[r].get(s, s): taken for s, taken in own.items()} for r, own in ranks.items()
    }


class DataReplay(DataHooks):
    """Gives the reference the `chosen` ranks' data, joined or one after another."""

    def __init__(
        self,
        recorder: StepRecorder,
        shares: CapturedData,
        chosen: list[int],
        in_turn: bool,
        refuse: Callable[[str], None],
    ) -> None:
        super().__init__(recorder)
        self._shares, self._chosen, self._in_turn, self._refuse = shares, chosen, in_turn, refuse
        self._counts, self._given = Counter[str](), dict[str, torch.Tensor]()
        self.has_grown = self.has_shrunk = self.has_padded = self.has_ended = False
        """Whether a batch was larger or smaller than the script's own, was padded, or ran out."""
        self.unmet = False
        """Whether noise was drawn that the ranks have nothing to match."""

    def _take(self, source: str, stack: str, value: Any) -> Any:
        kind = source.split()[0]
        if kind == NOISE and tensors.in_backward():  # A recomputation draws its own again.
            return self._given.get(checksum(value), value)
        given = value if stack in self._shares.skipped else self._choose(kind, source, value)
        if kind == NOISE:
            self._given[checksum(value)] = given
        return given

    def _choose(self, kind: str, source: str, own: Any) -> Any:
        shares, chosen, number = self._shares.of.get(source, []), self._chosen, self._counts[source]
        self._counts[source] += 1
        if self._in_turn and (len(shares) > 1 or kind == NOISE):
            number, chosen = number // len(chosen), [chosen[number % len(chosen)]]
        taken = [
            each[number]
            for at in chosen
            if shares and number < len(each := shares[at % len(shares)])
        ]
        if len(taken) < len(chosen):
            self.unmet |= kind == NOISE and torch.is_grad_enabled()
            return own
        if kind in (LOADER, UPLOAD):
            random.setstate(taken[0].generators[0])
            numpy.random.set_state(taken[0].generators[1])
            torch.set_rng_state(taken[0].generators[2])
        if not all(each.value for each in taken):
            self.has_ended = True
            return StopIteration
        # What is uploaded from a loader's batch was given already, and the script may split that.
        is_derived = self._shares.has_loader and (len(chosen) > 1 or self._shares.count == 1)
        if kind == UPLOAD and (len(shares) == 1 or is_derived):
            return own
        values = [map_tensors(torch.clone, pickle.loads(each.value)) for each in taken]
        if kind not in (LOADER, ENTRY):
            return self._fitted(
                kind, own, values, is_repeated=len(shares[0]) > 1, differ=len(shares) > 1
            )
        self.has_padded |= (
            len({t.shape[1:] for each in values for t in islice(tensors_in(each), 1)}) > 1
        )
        try:
            given = join(values if len(shares) > 1 else values[:1])
        except CannotJoin as error:
            return self._refuse(f"the ranks' batches cannot be joined: {error}")
        ours, theirs = (next(tensors_in(each), None) for each in (own, given))
        if ours is None or theirs is None or not (ours.ndim and theirs.ndim):
            return given
        self.has_grown |= len(theirs) > len(ours)
        self.has_shrunk |= 2 * len(theirs) <= len(ours)
        return given if ours.is_cpu else map_tensors(lambda each: each.to(ours.device), given)

    def _fitted(
        self,
        kind: str,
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
            options += [whole] if is_repeated or kind == NOISE else []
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
