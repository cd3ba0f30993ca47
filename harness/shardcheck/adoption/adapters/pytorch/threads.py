"""`MultiThreadedTestCase`, whose ranks are the threads of one process."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import pytest

from shardcheck.adoption.adapters.adapter import Requirements, patch
from shardcheck.adoption.adapters.launcher import SKIPS, HarnessLauncher
from shardcheck.adoption.adapters.pytorch import cases
from shardcheck.adoption.adapters.pytorch.exits import reading_exit_code
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.protocol.wording import name_ranks

_GROUPS = f"{cases.PACKAGE}.distributed.multi_threaded_pg"
_STALL = 0.5


class MultiThreaded(cases.PyTorchAdapter):
    """Runs tests whose ranks are threads. The journal cannot see their collectives."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        super().__init__(launcher)
        self._size = 0
        self._waiting: dict[threading.Thread, Any] = {}
        register_post_import_hook(self._patch_groups, _GROUPS)
        register_post_import_hook(self._patch_class, cases.DISTRIBUTED)

    @staticmethod
    def recognises(cls: type) -> bool:
        return cases.derives_from(cls, cases.DISTRIBUTED, "MultiThreadedTestCase")

    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        yield Requirements(self.world_size(item), 1, cases.TIMEOUT)

    def _patch_groups(self, module: Any) -> None:
        join, start = module.Collective.join, module.ProcessLocalGroup._start_coll
        synchronize = self.devices.backend.synchronize

        def join_in_order(collective: Any, rank: int, data: Any) -> Any:
            """One thread copies for all, on its own stream, and nothing else orders that."""
            synchronize()
            self._waiting[threading.current_thread()] = collective
            try:
                return join(collective, rank, data)
            finally:
                del self._waiting[threading.current_thread()]
                synchronize()

        def start_alike(kind: object, group: Any) -> Any:
            __tracebackhide__ = True
            collective = start(kind, group)
            if (ours := type(kind)) is not (theirs := type(collective._collective)):
                names = f"{theirs.__name__} and {ours.__name__}"
                raise AssertionError(f"ranks entered different collectives: {names}")
            return collective

        if not hasattr(module.ThreadLocalWorld, "comms"):
            patch(module.ThreadLocalWorld, comms=[])  # torch 2.11 destroys no group without it.
        patch(module.Collective, join=join_in_order)
        patch(module.ProcessLocalGroup, _start_coll=staticmethod(start_alike))

    def _patch_class(self, module: Any) -> None:
        base = module.MultiThreadedTestCase
        run, join = base.run_test_with_threaded_pg, base._join_threads

        def run_and_report(case: Any, test_name: str, rank: int, world_size: int) -> None:
            """Theirs loses what `perThreadSetUp` and `perThreadTearDown` raise."""
            try:
                run(case, test_name, rank, world_size)
            except BaseException as error:
                base.exception_queue.put((rank, sys.exc_info()))
                module.ProcessLocalGroup.exception_handle(error)

        def watch_and_join(threads: list[threading.Thread], method: Callable[..., Any]) -> None:
            __tracebackhide__ = True
            self._size = len(threads)
            if deadlock := self._watch(threads):
                base.exception_queue.put(deadlock)
                module.ProcessLocalGroup.exception_handle(None)
            join(threads, method)

        patch(base, run_test_with_threaded_pg=run_and_report)
        patch(base, _join_threads=staticmethod(watch_and_join))
        patch(base, _check_return_codes=staticmethod(self._raise_first))

    def _watch(self, threads: list[threading.Thread]) -> tuple[int, Any] | None:
        """Waits until all threads have ended, or the rest wait for partners that cannot come."""
        last, since = None, time.monotonic()
        while alive := [thread for thread in threads if thread.is_alive()]:
            alive[0].join(0.05)
            waits = [self._waiting.get(thread) for thread in alive]
            if waits != last or not all(wait and wait._count < wait._world_size for wait in waits):
                last, since = waits, time.monotonic()
            elif time.monotonic() - since > _STALL:
                return threads.index(alive[0]), (None, _deadlock(threads, alive, waits[0]), None)
        return None

    def _raise_first(self, failures: list[tuple[int, Any]], *_: object) -> None:
        """Theirs passes a test whose thread raised what is no `Exception`, as pytest's failures."""
        __tracebackhide__ = True
        skip = None
        for rank, (_, error, _) in failures:
            if isinstance(error, SystemExit) and isinstance(error.code, str):
                continue  # It was woken because another rank had ended.
            try:
                with reading_exit_code([0]):
                    raise error
            except SKIPS as skipped:
                skip = skip or skipped
            except BaseException:
                self.launcher.failed_thread = f"rank {rank} of {self._size}"
                raise
        if skip:
            raise skip


def _deadlock(
    threads: list[threading.Thread], alive: list[threading.Thread], wait: Any
) -> Exception:
    waiting = [threads.index(thread) for thread in alive]
    ended = [rank for rank in range(len(threads)) if rank not in waiting]
    cause = f"{name_ranks(ended)} finished while" if ended else "deadlock:"
    error = AssertionError(
        f"{cause} {name_ranks(waiting)} waited in {type(wait._collective).__name__}"
    )
    traceback, frame = None, sys._current_frames().get(alive[0].ident or 0)
    while frame:
        traceback, frame = (
            TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno),
            frame.f_back,
        )
    return error.with_traceback(traceback)
