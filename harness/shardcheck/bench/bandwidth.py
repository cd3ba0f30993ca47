"""What `shardcheck bench` has pytest run: a test for each collective."""

import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pytest
import torch

from shardcheck.bench.collectives import SETTINGS, bus_factor, elements, pieces
from shardcheck.bench.transfers import Transfer
from shardcheck.results.files import TIMINGS, Timing
from shardcheck.world import World, recorder

_ROUNDS, _SECONDS_A_ROUND, _MOST_CALLS = 5, 0.02, 200
_settings = json.loads(os.environ[SETTINGS])
_PAIRS = pytest.mark.world(needs="send_recv")


@pytest.mark.world(timeout=3600)
@pytest.mark.parametrize(
    "collective",
    [pytest.param(c, marks=[_PAIRS] if c == "send_recv" else []) for c in _settings["collectives"]],
)
def test_bandwidth(world: World, collective: str, record_property: Callable[..., Any]) -> None:
    if collective == "send_recv" and world.size == 1:
        pytest.skip("needs 2 ranks")
    dtype = getattr(torch, _settings["dtype"])
    row = dtype.itemsize * pieces(collective, world.size)
    counts = dict.fromkeys(
        elements(collective, length, world.size, dtype.itemsize) for length in _settings["bytes"]
    )
    timings, calls = {}, {}
    # Each round visits every size, so that a size's rounds show how the machine drifts.
    for _ in range(_ROUNDS):
        for count in counts:
            transfer = Transfer(world, collective, count, dtype)
            transfer.start()
            transfer.check()
            if count not in timings:
                calls[count] = min(int(_SECONDS_A_ROUND / _timed(transfer, 2)) + 1, _MOST_CALLS)
                what = world.backend.name, world.size, collective, _settings["dtype"], count * row
                timings[count] = Timing(*what, count * row * bus_factor(collective, world.size), [])
            timings[count].seconds.append(_timed(transfer, calls[count]))
    record_property(TIMINGS, list(map(asdict, timings.values())))


def _timed(transfer: Transfer, calls: int) -> float:
    """The mean over the ranks, of the seconds for one call."""
    world = transfer.world
    world.backend.synchronize()
    with recorder.paused():  # It costs more than a small collective does.
        world.exchange(None)
        began = time.perf_counter()
        for _ in range(calls):
            transfer.start()
        world.backend.synchronize()
        seconds = (time.perf_counter() - began) / calls
    return statistics.fmean(world.exchange(seconds))
