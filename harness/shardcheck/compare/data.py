"""The hooks that see the data which a script reads, on its ranks and on its reference alike.

Data is taken where it leaves a loader, where a host tensor is uploaded, and where it is drawn. Each
such place is a *source*. Ranks that got the same from a source have one *share* of it.
"""

import hashlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from shardcheck.compat import patches, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle.recorder import StepRecorder
from shardcheck.scripts.loaders import Batch
from shardcheck.scripts.session import Session

_MOST_ELEMENTS = 2**26
"""A larger tensor is not taken for data."""
_VALUES_OF_A_SAMPLE = 16
_OURS = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


class SourceKind(Enum):
    """Noise is drawn inside the model, and an entry is an input of the model."""

    LOADER, UPLOAD, DRAW, NOISE, ENTRY = range(5)


LOADER, UPLOAD, DRAW, NOISE, ENTRY = SourceKind


class Source(NamedTuple):
    """A place where data is taken."""

    kind: SourceKind
    place: object


class Stack(NamedTuple):
    """Digests of the call stack at which data was taken."""

    calls: str
    route: str
    """The innermost line and the functions around it, but not where in those it was called."""


class CapturedValue(NamedTuple):
    """One batch, random draw or upload, as a rank got it."""

    stack: Stack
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


class _ThreadState(threading.local):
    """Whether this thread is inside one of the hooks already."""

    is_busy = False


class DataHooks:
    """Passes all that the script reads through `_take`."""

    def __init__(self, recorder: StepRecorder, session: Session) -> None:
        self._recorder, self._loaders, self._thread = recorder, session.loaders, _ThreadState()
        self._reporter = session.reporter
        self.module_input: torch.Tensor | None = None
        """The first input of the module that was entered last."""
        self._batch_size = 0
        """The number of samples in the last loader's batch, if they are numbered."""
        session.loaders.subscribers.append(self._load)
        for name in ("to", "cuda"):
            patches.wrap(Reason.DATA, torch.Tensor, name, self._upload)
        recorder.on_draw = self._draw

    def _take(self, source: Source, stack: Stack, value: Any) -> Any:
        raise NotImplementedError

    def _pass(self, kind: SourceKind, value: Any, name: object = None) -> Any:
        # Other threads keep no order, as when transformers loads weights with a pool of them.
        if kind in (UPLOAD, DRAW) and threading.current_thread() is not threading.main_thread():
            return value
        frames = [f for f, _ in traceback.walk_stack(sys._getframe())]
        if kind != LOADER and any(map(_is_building, frames)):
            return value
        own = [f for f in frames if not f.f_code.co_filename.startswith(_OURS)]
        if kind == LOADER:  # A progress bar may stand between the loader and the loop on one rank.
            own = [frame for frame in own if not frame.f_code.co_flags & inspect.CO_GENERATOR]
        lines = [f"{frame.f_code.co_filename}:{frame.f_lasti}" for frame in own]
        place = name if kind in (LOADER, ENTRY) else f"{lines[:1]} {torch.is_grad_enabled()} {name}"
        route = [*lines[:1], *(frame.f_code.co_name for frame in own)]
        stack = Stack(*(hashlib.sha256(str(each).encode()).hexdigest() for each in (lines, route)))
        self._thread.is_busy = True
        try:
            with tensors.outside_modes():
                return self._take(Source(kind, place), stack, value)
        finally:
            self._thread.is_busy = False

    def _is_off(self) -> bool:
        return torch.compiler.is_compiling() or self._thread.is_busy or self._loaders.is_fetching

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
        # `cuda` may be made of `to`.
        was_busy, self._thread.is_busy = self._thread.is_busy, True
        try:
            return move(tensor, *args, **options)
        finally:
            self._thread.is_busy = was_busy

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
