"""The data that a script's ranks read, and how its reference is given the same.

Data is taken where it leaves a loader, where a host tensor is uploaded, and where it is drawn. Each
such place is a *source*. Ranks that got the same from a source have one *share* of it.
"""

import hashlib
import inspect
import os
import pickle
import random
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable
from enum import Enum
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from shardcheck.compare.joining import CannotJoin, join
from shardcheck.compat import patches, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle.locating import nearest_samples
from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.oracle.tensors import checksum
from shardcheck.scripts.loaders import END, Batch
from shardcheck.scripts.session import Session
from shardcheck.scripts.store import Store

_MOST_ELEMENTS, _MOST_BYTES = 2**26, 2**32
"""Of one tensor, and of all that a rank keeps, as an evaluation may read much before step 1."""
_MOST_UNDER_NO_GRAD = 64
_VALUES_OF_A_SAMPLE = 16
_STEPS_AHEAD = 1
"""A loader may fetch a batch so many steps before the one that trains on it."""
_Recent = tuple["Source", int, "CapturedValue", Any]
_OURS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class SourceKind(Enum):
    """Noise is drawn inside the model, and an entry is an input of the model."""

    LOADER, UPLOAD, DRAW, NOISE, ENTRY = range(5)


LOADER, UPLOAD, DRAW, NOISE, ENTRY = SourceKind


class Source(NamedTuple):
    """A place where data is taken."""

    kind: SourceKind
    place: object


class CapturedValue(NamedTuple):
    """One batch, random draw or upload, as a rank got it."""

    stack: str
    digest: str
    value: bytes | None
    """Pickled. Empty at a loader's end, and None if its step is not compared."""
    generators: tuple[Any, Any, torch.Tensor]
    """Python's, numpy's and torch's, just after."""
    is_bare: bool = False
    """Whether only its tensors are kept, as the rest cannot be pickled."""
    samples: torch.Tensor | None = None
    """For noise with a row for each sample: some values of those samples, to know them by."""
    size: int = 0
    """For a loader's batch: how many samples it was made of, if they are numbered."""


class DataHooks:
    """Passes all that the script reads through `_take`."""

    def __init__(self, recorder: StepRecorder, session: Session) -> None:
        self._recorder, self._loaders, self._is_busy = recorder, session.loaders, False
        self._reporter = session.reporter
        self.module_input: torch.Tensor | None = None
        """The first input of the module that was entered last."""
        self._batch_size = 0
        """The number of samples in the last loader's batch, if they are numbered."""
        session.loaders.subscribers.append(self._load)
        for name in ("to", "cuda"):
            patches.wrap(Reason.DATA, torch.Tensor, name, self._upload)
        recorder.on_draw = self._draw

    def _take(self, source: Source, stack: str, value: Any) -> Any:
        raise NotImplementedError

    def _pass(self, kind: SourceKind, value: Any, name: object = None) -> Any:
        frames = [f for f, _ in traceback.walk_stack(sys._getframe())]
        if kind != LOADER and any(map(_is_building, frames)):
            return value
        own = [f for f in frames if not f.f_code.co_filename.startswith(_OURS)]
        if kind == LOADER:  # A progress bar may stand between the loader and the loop on one rank.
            own = [frame for frame in own if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        lines = [f"{frame.f_code.co_filename}:{frame.f_lasti}" for frame in own]
        place = name if kind in (LOADER, ENTRY) else f"{lines[:1]} {torch.is_grad_enabled()} {name}"
        self._is_busy = True
        try:
            with tensors.outside_modes():
                return self._take(
                    Source(kind, place), hashlib.sha256(str(lines).encode()).hexdigest(), value
                )
        finally:
            self._is_busy = False

    def _is_off(self) -> bool:
        return self._is_busy or self._loaders.is_fetching or torch.compiler.is_compiling()

    def _load(self, batch: Batch) -> None:
        if not self._is_off():
            self._batch_size = len(batch.indices)
            batch.value = self._pass(LOADER, batch.value, batch.source.number)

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

    def _samples_of(self, noise: torch.Tensor) -> torch.Tensor | None:
        """Returns a few values of each sample that some noise is for, if it has a row for each."""
        input = self.module_input
        if type(input) is not torch.Tensor or not noise.ndim or input.shape[:1] != noise.shape[:1]:
            return None
        if input.layout != torch.strided or input.is_complex() or not input.numel():
            return None
        rows = input.detach().reshape(len(input), -1)
        return rows[:, :: rows.size(1) // _VALUES_OF_A_SAMPLE | 1].to(torch.float32, copy=True)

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

    def __init__(self, recorder: StepRecorder, session: Session, store: Store) -> None:
        super().__init__(recorder, session)
        self._store, self._room = store, _MOST_BYTES
        self.taken: dict[Source, list[CapturedValue]] = {}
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

    def _take(self, source: Source, stack: str, value: Any) -> Any:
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
def _passed_over(stack: str) -> CapturedValue:
    return CapturedValue(stack, "", None, _generators())


class CapturedData:
    """All ranks' data, by source, in the order of the ranks that first have each share."""

    def __init__(self, ranks: dict[int, dict[Source, list[CapturedValue]]]) -> None:
        ranks = _with_first_ranks_loaders(ranks)
        self.of: dict[Source, list[list[CapturedValue]]] = {}
        self.skipped: set[str] = set()
        """The stacks that only some ranks came by, as to evaluate."""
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


def _with_first_ranks_loaders(
    ranks: dict[int, dict[Source, list[CapturedValue]]],
) -> dict[int, dict[Source, list[CapturedValue]]]:
    """Loaders are numbered as they are first used, and some ranks may use more."""

    def places(own: dict[Source, list[CapturedValue]]) -> dict[Source, tuple[str, int]]:
        seen, found = Counter[str](), {}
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

    def _take(self, source: Source, stack: str, value: Any) -> Any:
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
            len({t.shape[1:] for each in values for t in islice(tensors_in(each), 1)}) > 1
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
