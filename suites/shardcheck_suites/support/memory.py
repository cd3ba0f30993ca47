"""Live bytes on a device, counted from storages, so that no allocator statistics are needed."""

import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck_suites.support.internals import TorchDispatchMode, tree_leaves


def size_of(module: nn.Module, recurse: bool = True) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters(recurse))


class LiveBytes(TorchDispatchMode):
    """Counts every storage that an op returns while the mode is on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._peak = 0
        self._communicated = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It will be back with the local tensors.
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.device.type == self._device_type:
                self._storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if self._count() > self._peak:
            self._peak = max(self._peak, self.now())
        self._communicated |= func.namespace == "c10d"
        return result

    def _count(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def now(self) -> int:
        if self._communicated:  # A library's thread lets go of its buffers just after it is done.
            for _ in range(10):  # Many naps, so that it gets a turn on a busy machine too.
                time.sleep(0.001)
            self._communicated = False
        return self._count()

    def take_peak(self) -> int:
        peak, self._peak = max(self._peak, self.now()), 0
        return peak


def collect_until(is_freed: Callable[[], bool]) -> None:
    """For at most two seconds: another thread may let go of a model just after backward returns."""
    for _ in range(100):
        gc.collect()
        if is_freed():
            return
        time.sleep(0.02)
