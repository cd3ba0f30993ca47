"""Observes what this rank asks of its collective library, and what it waits for.

A kernel on each `c10d` op sees every call, under whichever Python name and from C++ too, and
costs other ops nothing.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.backend.interface import Backend
from shardcheck.compat import c10d, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import storage_id
from shardcheck.protocol.journal import Call, Refused
from shardcheck.world import signatures
from shardcheck.world.journal import has_python_caller, journal
from shardcheck.world.trace import add_to_open_traces


class CollectiveRecorder:
    """Feeds the journal and the open traces, for as long as it is held."""

    def __init__(self, descriptor: int | None) -> None:
        if descriptor is not None:
            journal.open(descriptor)
        self.on_call: Callable[[Call], None] = lambda call: None
        """Sees each call first, and may refuse it."""
        # Holding a `Work` would keep its tensors alive, so only the newest is held: its Python
        # object must last until the caller gets it.
        self._works: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._newest = threading.local()
        self._outputs: dict[int, int] = {}
        self._stream_device, self._on_stream = "", deque[int](maxlen=4096)
        self.register_kernels()
        _recorders.add(self)
        # No op sees these two, and without them a rank that waits there would seem to be working.
        patches.replace(Reason.WAITS, dist.Work, "wait", self._wait(dist.Work.wait))
        c10d.around_new_groups(journal.blocking)

    def register_kernels(self) -> None:
        """They last as long as `libraries` holds them."""
        self.libraries = [torch.library.Library(n, "IMPL") for n in ("c10d", c10d.FUNCTIONAL_OPS)]
        for name in signatures.OPS:
            if hasattr(torch.ops.c10d, name):
                self._intercept(self.libraries[0], name, self._collective)
        self._intercept(self.libraries[1], "wait_tensor", self._functional_wait)

    def follow_streams(self, backend: Backend) -> None:
        """For a library such as NCCL, whose waits return at once, and hold up only the stream."""

        def mark() -> Any:
            if backend.device_type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            (event := backend.event()).record()
            return event

        def capture(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            journal.flush()  # No event may be asked about during a capture.
            return original(*args, **options)

        journal.mark, self._stream_device = mark, backend.device_type
        patches.wrap(Reason.WAITS, torch.cuda.CUDAGraph, "capture_begin", capture)

    def forget(self) -> None:
        self._newest.work = None
        self._outputs.clear()

    def _intercept(self, library: Any, name: str, observe: Callable[..., Any]) -> None:
        op = getattr(getattr(torch.ops, library.ns), name).default
        names = c10d.argument_names(op)
        key = torch.DispatchKey.BackendSelect

        @torch.compiler.disable
        def kernel(keys: Any, *args: Any) -> Any:
            def run() -> Any:
                return op.redispatch(keys.remove(key), *args)

            if keys.has(torch.DispatchKey.Meta):
                return run()
            return observe(name, dict(zip(names, args, strict=False)), run)

        library.impl(name, kernel, key.name, with_keyset=True)

    def _collective(self, name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        members = c10d.ranks_of(group)
        if members is None:
            return run()
        call = signatures.describe(name, arguments, group, members)
        self.on_call(call)
        number = journal.issue(call)
        try:
            result = run()
        except BaseException:
            journal.write(Refused(number))
            raise
        add_to_open_traces(call)
        tensors = signatures.flatten(next(iter(arguments.values())))
        if tensors and tensors[0].device.type == self._stream_device:
            self._on_stream.append(number)
        work = signatures.work_of(result)
        self._newest.work = work if has_python_caller() else None
        if work is not None:
            self._works[work] = number
        for tensor in tensors:
            if not tensor.is_sparse:
                self._outputs[storage_id(tensor)] = number
        return result

    def _functional_wait(self, name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        self._newest.work = None
        number = self._outputs.pop(storage_id(arguments["tensor"]), None)
        if number is None:
            return run()
        with journal.waiting(number, on_stream=number in reversed(self._on_stream)):
            return run()

    def _wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            self._newest.work = None
            number = self._works.get(work)
            if number is None:
                return original(work, *args, **kwargs)
            with journal.waiting(
                number, _seconds(*args, *kwargs.values()), number in reversed(self._on_stream)
            ):
                return original(work, *args, **kwargs)

        return wait


_recorders: weakref.WeakSet[CollectiveRecorder] = weakref.WeakSet()


@contextmanager
def paused() -> Iterator[None]:
    """All ranks must pause at the same call. A hang in the block is found by the time-out only."""
    for recorder in _recorders:
        recorder.libraries.clear()
    try:
        yield
    finally:
        for recorder in _recorders:
            recorder.register_kernels()


def _seconds(timeout: object = None, *_: object) -> float:
    """To torch, a time-out of zero is none."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if isinstance(seconds, float) and seconds > 0 else math.inf
