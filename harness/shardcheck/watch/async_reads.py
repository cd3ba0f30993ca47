"""Reads of a device that never make the host wait for it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

_LAST_WAIT = 2.0
"""At the end. The device may be stuck in a collective for ever."""


class AsyncReads:
    """What `fetch` returns holds its values once the next callback that `then` gets is called."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()
        self._pending: deque[tuple[list[Any], Callable[[], object]]] = deque()

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor.clone()
        self._devices.add(tensor.device)
        return tensor.to("cpu", non_blocking=True)

    def then(self, callback: Callable[[], object]) -> None:
        events = []
        while self._devices:
            module = getattr(torch, (device := self._devices.pop()).type)
            events.append(module.Event())
            events[-1].record(module.current_stream(device))
        self._pending.append((events, callback))
        self.look()

    def look(self, is_last: bool = False) -> None:
        deadline = time.monotonic() + (_LAST_WAIT if is_last else 0)
        while self._pending:
            if all(event.query() for event in self._pending[0][0]):
                self._pending.popleft()[1]()
            elif time.monotonic() >= deadline:
                return
