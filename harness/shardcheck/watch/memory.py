"""Warnings about a device's memory: what is put on another rank's, and what is never freed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardcheck.compat import tensors
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.rules import report
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.reporter import Reporter
from shardcheck.translation import Devices
from shardcheck.world.journal import caller

_SUSPECT, _SURE = 8, 16
"""Steps in a row after which it has grown. At the first, one step's tensors are traced."""
_MOST_FOR_METRICS = 2**16


class _Tracing(TorchFunctionMode):
    """Notes the size of each new tensor, and the line that makes it."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[weakref.ref[Any], int, str]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        is_new = type(made) is torch.Tensor and not any(made is each for each in args)
        is_new = is_new and getattr(func, "__name__", "") != "__get__"
        if is_new and not (made.is_cpu or made.is_sparse or torch.compiler.is_compiling()):
            self.made.append((weakref.ref(made), made.numel(), caller()))
        return made


class MemoryWarnings(Listener):
    """The allocator's count is the host's, so reading it waits for nothing."""

    def __init__(self, devices: Devices, reporter: Reporter) -> None:
        self._devices, self._reporter, self._step = devices, reporter, Step(0)
        self._used, self._start, self._growing = 0, 0, 0
        self._tracing, self._is_tracing, self._has_warned = _Tracing(), False, False
        self._own: set[torch.device] = set()

    def began(self, step: Step) -> None:
        self._step = step

    def after(self, update: OptimizerStep) -> None:
        self._own |= {param.tensor.device for param in self._step.params()}
        for device, where in self._devices.other_devices.items():
            if device not in self._own and any(own.type != "cpu" for own in self._own):
                text = f"{where} puts tensors on {device}, which is another rank's device"
                self._reporter.warn(report(Difference(Kind.ANOTHER_RANKS_DEVICE, text)))
        if not (update.ordinal or self._has_warned) and self._devices.backend.has("memory_stats"):
            self._follow_growth()

    def _follow_growth(self) -> None:
        used = self._devices.backend.memory_allocated()
        self._growing, self._used = self._growing + 1 if used > self._used else 0, used
        self._stop_tracing()
        if self._growing == _SUSPECT and not tensors.has_function_modes():
            self._start, self._tracing, self._is_tracing = used, _Tracing().__enter__(), True
        elif self._growing == _SURE:
            self._has_warned = True
            self._warn((used - self._start) // (_SURE - _SUSPECT))

    def _warn(self, growth: int) -> None:
        """A lone number that is kept is a metric, and cheap unless a graph hangs on it."""
        alive = [(size, line) for tensor, size, line in self._tracing.made if tensor() is not None]
        size, line = max(alive, default=(0, ""))
        if self._start and (size > 1 or growth > _MOST_FOR_METRICS):
            text = f"device memory has grown in each of {_SURE} steps, by {growth:,} bytes a step"
            kept = f". A tensor that is made at {line} is kept" if line else ""
            self._reporter.warn(report(Difference(Kind.GROWING_MEMORY, text + kept)))

    def _stop_tracing(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            self._tracing.__exit__(None, None, None)
