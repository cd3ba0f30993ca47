"""The host as a device module. `torch.cpu` has too little of what `torch.cuda` has."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Event:
    """All work is done by the time that it is recorded."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...
    def synchronize(self) -> None: ...


class Stream(torch.cpu.Stream):
    """All work runs at once, and in order."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...


_default_stream = Stream()
_streams, _indices = [_default_stream], [0]


@contextmanager
def _choosing(stack: list[Any], chosen: Any) -> Iterator[None]:
    stack.append(stack[-1] if chosen is None else chosen)
    try:
        yield
    finally:
        stack.pop()


def set_device(device: Any) -> None:
    """Only an index tells one of these devices from another."""
    if isinstance(device, int):
        _indices[-1] = device


FUNCTIONS: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "current_device": lambda: _indices[-1],
    "current_stream": lambda device=None: _streams[-1],
    "default_stream": lambda device=None: _default_stream,
    "device": lambda device: _choosing(_indices, device if isinstance(device, int) else None),
    "empty_cache": lambda: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "initial_seed": torch.initial_seed,
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": torch.default_generator.manual_seed,
    "set_device": set_device,
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "stream": lambda stream: _choosing(_streams, stream),
    "synchronize": torch.cpu.synchronize,
}
