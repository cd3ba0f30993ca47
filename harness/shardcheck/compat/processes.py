"""`multiprocessing`'s private names. It has no hook on a child's start, end or errors."""

import concurrent.futures.process
import multiprocessing.pool
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


def in_each_child(begin: Callable[[BaseProcess], object]) -> None:
    """Has each new `multiprocessing` child call a function first, whatever the start method."""

    def bootstrap(original: Callable[..., int], process: Any, *args: Any, **options: Any) -> int:
        begin(process)
        return original(process, *args, **options)

    patches.wrap(Reason.CHILDREN, BaseProcess, "_bootstrap", bootstrap)


def index_of(process: Any) -> int | None:
    """The one that `torch.multiprocessing.spawn` gives its function."""
    target = getattr(process, "_target", None)
    is_torchs = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
    return int(process._args[1]) if is_torchs else None


def on_failed_task(tell: Callable[[BaseException], object]) -> None:
    """Calls `tell` when a task fails in the worker of a pool, which then lives on."""

    def carry(
        original: Callable[..., None], carrier: Any, error: BaseException, trace: Any
    ) -> None:
        tell(error)
        original(carrier, error, trace)

    for carrier in (
        multiprocessing.pool.ExceptionWithTraceback,  # type: ignore[attr-defined]
        concurrent.futures.process._ExceptionWithTraceback,
    ):
        patches.wrap(Reason.CHILDREN, carrier, "__init__", carry)
