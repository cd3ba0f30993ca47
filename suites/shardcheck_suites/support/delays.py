"""Work that keeps a stream busy for about as long on a slow device as on a fast one."""

import time

import torch

from shardcheck import World

_SECONDS, _WIDEST, _MOST_PRODUCTS = 0.03, 4096, 64
_work: dict[torch.device, tuple[int, int]] = {}
"""For each device, the width of a matrix and how often to square it."""


def calibrate(world: World) -> None:
    """Call it before the test: it synchronises, which would hide a missing wait."""
    if world.backend.has("stream_order") or world.device in _work:
        return
    width = 128
    while (took := min(_time(world, width) for _ in range(2))) < 0.001 and width < _WIDEST:
        width *= 2
    _work[world.device] = width, max(1, min(int(_SECONDS / took), _MOST_PRODUCTS))


def delay(world: World) -> None:
    """Keep the current stream busy. A backend that checks the order itself needs no delay."""
    if not world.backend.has("stream_order"):
        _square(world.device, *_work[world.device])


def _square(device: torch.device, width: int, times: int) -> None:
    matrix = torch.ones(width, width, device=device)
    for _ in range(times):
        matrix = matrix @ matrix * 0


def _time(world: World, width: int) -> float:
    began = time.perf_counter()
    _square(world.device, width, 1)
    world.backend.synchronize()
    return time.perf_counter() - began
