"""The global random number generators of a rank."""

import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch

_Generator = tuple[Callable[[], Any], Callable[[Any], object]]


def _generators(device: torch.device) -> dict[str, _Generator]:
    found: dict[str, _Generator] = {
        "Python": (random.getstate, random.setstate),
        "numpy": (numpy.random.get_state, numpy.random.set_state),
        "torch": (torch.get_rng_state, torch.set_rng_state),
    }
    if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        found[device.type] = module.get_rng_state, module.set_rng_state  # type: ignore[union-attr]
    return found


def read(device: torch.device) -> dict[str, Any]:
    return {name: get() for name, (get, _) in _generators(device).items()}


def write(device: torch.device, states: dict[str, Any]) -> None:
    for name, (_, put) in _generators(device).items():
        if name in states:
            put(states[name])


def digest(state: Any) -> int:
    return zlib.crc32(
        state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
    )


def differing(first: dict[str, Any], second: dict[str, Any]) -> set[str]:
    return {name for name in first.keys() & second if digest(first[name]) != digest(second[name])}
