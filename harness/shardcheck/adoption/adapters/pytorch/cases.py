"""PyTorch's `TestCase`, which needs one process, and what all of its classes have in common."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest

from shardcheck.adoption.adapters.adapter import Adapter, Requirements
from shardcheck.adoption.adapters.launcher import HarnessLauncher
from shardcheck.adoption.adapters.pytorch.devices import choose_the_device
from shardcheck.compat.imports import register_post_import_hook

PACKAGE = "torch.testing._internal"
DISTRIBUTED = f"{PACKAGE}.common_distributed"
TIMEOUT = 300
"""Seconds that PyTorch's harness gives a test."""


def derives_from(cls: type, module: str, *names: str) -> bool:
    return any(base.__module__ == module and base.__name__ in names for base in cls.__mro__)


def runs_in_its_parent(case: Any) -> bool:
    """A `LocalTensor` holds every rank's part."""
    return getattr(case, "is_local_tensor_enabled", False) is True


class PyTorchAdapter(Adapter):
    """Shows a test under one name, whichever device it was instantiated for."""

    def names(self, item: pytest.Function, names: list[str]) -> list[str]:
        if not derives_from(item.cls, f"{PACKAGE}.common_device_type", "DeviceTypeTestBase"):
            return names
        *outer, cls, test = names
        kind = item.cls.device_type
        return [*outer, cls.removesuffix(kind.upper()), re.sub(rf"(.*)_{kind}", r"\1", test)]

    def world_size(self, item: pytest.Function) -> int:
        try:
            return max(int(item.instance.world_size), 1)
        except Exception:  # Its set-up will raise the same, or else give it what it lacks.
            return self.devices.count


class SingleProcess(PyTorchAdapter):
    """A test that starts no process may still name a device, or make a fake or threaded group."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        super().__init__(launcher)
        os.environ.setdefault("PYTORCH_PRINT_REPRO_ON_FAILURE", "0")  # We give our own command.
        for module, patch in choose_the_device.items():
            register_post_import_hook(partial(patch, self.devices), f"{PACKAGE}.{module}")

    @staticmethod
    def recognises(cls: type) -> bool:
        return derives_from(cls, f"{PACKAGE}.common_utils", "TestCase")

    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        yield Requirements(1, 1, TIMEOUT)
