"""The record of collectives: what this rank asked of its collective library, and what it waits for.

A kernel on each `c10d` op sees every call, under whichever Python name and from C++ too, and
costs other ops nothing.
"""

import itertools
import json
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardcheck import compat, signatures
from shardcheck.patching import patched
from shardcheck.protocol import Call
from shardcheck.wording import name_ranks

_NOT_THE_CALLER = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parent}{os.sep}",
    os.path.join(sysconfig.get_path("stdlib"), "contextlib"),
    "<",
)
_QUIET_THREADS = ("multiprocessing.", "tqdm.", "torch.utils.data.", "torch._inductor.")


class Trace(list[Call]):
    """Collectives in the order they were issued. `str()` gives one a line, for snapshots."""

    def note(self, text: str) -> None:
        """Mark a moment, such as the start of backward."""
        self.append(Call(f"-- {text}", "", []))

    def of(self, op: str) -> "Trace":
        return Trace(call for call in self if call.op == op)

    @property
    def units(self) -> list[str]:
        return [call.unit for call in self]

    def __str__(self) -> str:
        lines = (f"{call} {call.unit}".rstrip() if call.members else call.op for call in self)
        return "".join(f"{line}\n" for line in lines)


_traces: list[Trace] = []


@contextmanager
def record_collectives() -> Iterator[Trace]:
    """Record the collectives that this rank issues inside the block."""
    if journal.descriptor is None:
        raise RuntimeError("record_collectives() works on a rank: ask for the `world` fixture")
    _traces.append(trace := Trace())
    try:
        yield trace
    finally:
        _traces[:] = [other for other in _traces if other is not trace]


class Journal:
    """Appends events to a file that the template reads, so that a crash or hang loses none."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self._numbers = itertools.count()

    def write(self, event: str, number: int, detail: int | str = 0) -> None:
        """`detail` is JSON already: `json.dumps` would cost more than the write."""
        if self.descriptor is not None:
            os.write(self.descriptor, f'["{event}",{number},{detail}]\n'.encode())

    def call(self, call: Call) -> int:
        call.where, call.unit = _origin()
        if (error := sys.exc_info()[1]) and not isinstance(error, StopIteration | GeneratorExit):
            call.handling = traceback.format_exception_only(error)[0].partition("\n")[0][:200]
        number = next(self._numbers)
        self.write("call", number, json.dumps([*vars(call).values()]))
        return number

    @contextmanager
    def blocking(self, op: str, group: str, members: list[int]) -> Iterator[None]:
        """Record a meeting of ranks that does not go through a `c10d` op."""
        call = Call(op, group, members, options=name_ranks(members), contract=f"{op} {members}")
        with _Waiting(self.call(call)):
            yield


journal = Journal()


class _Waiting:
    """Records that this rank waits for a call. A generator would cost more, at each collective."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __enter__(self) -> None:
        journal.write("wait", self._number, other_threads())

    def __exit__(self, *error: object) -> None:
        journal.write("resume", self._number)


def other_threads() -> int:
    """How many other Python threads might issue a collective."""
    return len(busy_threads()) if threading.active_count() > 1 else 0


def busy_threads() -> list[threading.Thread]:
    return list(filter(_may_communicate, threading.enumerate()))


def _may_communicate(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or isinstance(thread, threading._DummyThread):
        return False
    if thread is threading.main_thread() and compat.in_backward():
        return False  # We are autograd's thread, and it waits for us.
    frame = sys._current_frames().get(thread.ident or 0)
    if frame and frame.f_code.co_name == "_worker" and "futures" in frame.f_code.co_filename:
        return False  # An executor's thread with nothing to do.
    owner = getattr(thread, "_target", None) or type(thread)
    return not (getattr(owner, "__module__", None) or "").startswith(_QUIET_THREADS)


def _origin() -> tuple[str, str]:
    """The caller's line, and the unit that it serves."""
    frame, unit = _caller(sys._getframe())
    if frame is None:  # Autograd's own threads have no caller, so take the line of `backward()`.
        frame, outer = _caller(sys._current_frames().get(threading.main_thread().ident or 0))
        unit = unit or outer
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "", unit


def _caller(frame: FrameType | None) -> tuple[FrameType | None, str]:
    unit = ""
    while frame and (code := frame.f_code).co_filename.startswith(_NOT_THE_CALLER):
        if not unit and code.co_name in compat.UNIT_METHODS:
            unit = compat.unit_of_frame(frame)
        frame = frame.f_back
    return frame, unit


class Recorder:
    """Feeds the journal and the open traces. It stays installed until it is closed."""

    def __init__(self, descriptor: int) -> None:
        journal.descriptor = descriptor
        os.register_at_fork(after_in_child=lambda: setattr(journal, "descriptor", None))
        # Holding a `Work` would keep its tensors alive, so only the newest is held: its Python
        # object must last until the caller gets it.
        self._works: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._newest = threading.local()
        self._outputs: dict[int, int] = {}
        self._libraries = [torch.library.Library(n, "IMPL") for n in ("c10d", "_c10d_functional")]
        for name in signatures.OPS:
            if hasattr(torch.ops.c10d, name):
                self._intercept(self._libraries[0], name, self._collective)
        self._intercept(self._libraries[1], "wait_tensor", self._functional_wait)
        self._patches = ExitStack()
        self._patches.enter_context(patched(dist.Work, "wait", self._wait(dist.Work.wait)))
        helper = self._new_group(c10d._new_process_group_helper)
        self._patches.enter_context(patched(c10d, "_new_process_group_helper", helper))

    def forget(self) -> None:
        self._newest.work = None
        self._outputs.clear()

    def _intercept(self, library: Any, name: str, observe: Callable[..., Any]) -> None:
        op = getattr(getattr(torch.ops, library.ns), name).default
        names = [argument.name for argument in op._schema.arguments]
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
        members = compat.ranks_of(group)
        if members is None:
            return run()
        call = signatures.describe(name, arguments, group.group_name, members)
        number = journal.call(call)
        try:
            result = run()
        except BaseException:
            journal.write("refused", number)
            raise
        for trace in _traces:
            trace.append(call)
        boxed = result[-1] if isinstance(result, tuple) else result
        self._newest.work = work = signatures.unbox_work(boxed)
        if work is not None:
            self._works[work] = number
        for tensor in signatures.flatten(next(iter(arguments.values()))):
            if not tensor.is_sparse:
                self._outputs[tensor.untyped_storage()._cdata] = number
        return result

    def _functional_wait(self, name: str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        self._newest.work = None
        number = self._outputs.pop(arguments["tensor"].untyped_storage()._cdata, None)
        if number is None:
            return run()
        with _Waiting(number):
            return run()

    def _wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            self._newest.work = None
            number = self._works.get(work)
            if number is None or any((*args, *kwargs.values())):  # A wait with a time-out ends.
                return original(work, *args, **kwargs)
            with _Waiting(number):
                return original(work, *args, **kwargs)

        return wait

    def _new_group(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def new_group(size: int, rank: int | None, ranks: list[int], *args: Any, **kw: Any) -> Any:
            library, _, name = args[:3]
            if rank is None or library == "fake":
                return original(size, rank, ranks, *args, **kw)
            op = "new_group" if ranks else "init_process_group"
            with journal.blocking(op, name, list(ranks or range(size))):
                return original(size, rank, ranks, *args, **kw)

        return new_group
