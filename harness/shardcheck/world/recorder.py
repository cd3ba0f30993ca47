"""Observes what this rank asks of its collective library, and what it waits for.

A kernel on each `c10d` op sees every call, under whichever Python name and from C++ too, and
costs other ops nothing.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from shardcheck.world.streams import Queued, Streams
from shardcheck.world.trace import add_to_open_traces


class CollectiveRecorder:
    """Feeds the journal and the open traces, for as long as it is held."""

    def __init__(self, descriptor: int | None, backend: Backend) -> None:
        if descriptor is not None:
            journal.open(descriptor)
        self.on_call: Callable[[Call], None] = lambda call: None
        """Sees each call first, and may refuse it."""
        # Holding a `Work` would keep its tensors alive, so only the newest is held: its Python
        # object must last until the caller gets it.
        self._works: weakref.WeakKeyDictionary[Any, Queued] = weakref.WeakKeyDictionary()
        self._newest = threading.local()
        self._outputs: dict[int, Queued] = {}
        self._device_type, self._streams = backend.device_type, None
        if backend.has_streams_for_collectives():
            self._streams = Streams(backend)
            journal.holding_up = self._streams.holding_up
        self.register_kernels()
        _recorders.add(self)
        # No op sees these two, and without them a rank that waits there would seem to be working.
        patches.replace(Reason.WAITS, dist.Work, "wait", self._wait(dist.Work.wait))
        c10d.around_new_groups(journal.blocking)

    def register_kernels(self) -> None:
        """Registers the kernels that record collectives. They last while `libraries` holds them."""
        self.libraries = [torch.library.Library(n, "IMPL") for n in ("c10d", c10d.FUNCTIONAL_OPS)]
        for name in signatures.OPS:
            if hasattr(torch.ops.c10d, name):
                self._intercept(self.libraries[0], name, self._collective)
        self._intercept(self.libraries[1], "wait_tensor", self._functional_wait)

    def forget(self) -> None:
        self._newest.work = None
        self._outputs.clear()
        if self._streams:
            self._streams.forget()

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

        def run_as(number: int) -> Any:
            try:
                return run()
            except BaseException:
                journal.write(Refused(number))
                raise

        tensors = signatures.flatten(next(iter(arguments.values())))
        if self._streams and tensors and tensors[0].device.type == self._device_type:
            is_async = arguments.get("async_op", True)
            queued, result = self._streams.run(call, is_async, journal.issue, run_as)
        else:
            queued = Queued(journal.issue(call))
            result = run_as(queued.number)
        add_to_open_traces(call)
        work = signatures.work_of(result)
        self._newest.work = work if has_python_caller() else None
        if work is not None:
            self._works[work] = queued
        for tensor in tensors:
            if not tensor.is_sparse:
                self._outputs[storage_id(tensor)] = queued
        return result

    def _functional_wait(self, name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        with self._waiting(self._outputs.pop(storage_id(arguments["tensor"]), None)):
            return run()

    def _wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            with self._waiting(self._works.get(work), _seconds(*args, *kwargs.values())):
                return original(work, *args, **kwargs)

        return wait

    def _waiting(
        self, queued: Queued | None, timeout: float = math.inf
    ) -> AbstractContextManager[None]:
        self._newest.work = None
        if queued is None:
            return nullcontext()
        if self._streams:
            self._streams.waited_for(queued)
        return journal.waiting(queued.number, timeout)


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
    """Returns a wait's time-out in seconds. To torch, a time-out of zero is none."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if isinstance(seconds, float) and seconds > 0 else math.inf
