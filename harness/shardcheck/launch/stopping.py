"""Ends a script's ranks as gently as torchrun does, and never in the middle of a write."""

import signal
import time
from collections.abc import Callable

from shardcheck.launch.pool import Pool
from shardcheck.protocol.messages import (
    Exited,
    KeepDescendants,
    ListWrites,
    Report,
    Shutdown,
    Signal,
    Writes,
)
from shardcheck.protocol.scripts import Halt

_LOOK_EVERY = 0.15
_QUIET, _QUIET_AT_WORK = 0.5, 30.0
"""How long open files must stay as they are to be taken for logs. At work, a save may pause."""


def release(pool: Pool, seconds: float) -> None:
    """Lets the ranks exit, once all have reached their end.

    They now exit, and what they started lives on.
    """
    pool.job.send(KeepDescendants())
    pool.job.send(Shutdown())
    _wait_for_exits(pool, seconds)


def stop(pool: Pool, ended: set[int], seconds: float, was_signalled: bool = False) -> None:
    """The `ended` ranks wait only for our word. The others get SIGTERM, and then these seconds."""
    if not was_signalled:
        pool.job.send(Halt(), pool.job.alive - ended)
    halted = _let_writes_end(pool, ended)
    if not was_signalled:
        pool.job.send(Signal(signal.SIGTERM), pool.job.alive - halted)
    pool.job.send(Shutdown(), halted)
    _wait_for_exits(pool, seconds)


def _wait_for_exits(pool: Pool, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while pool.job.alive and (received := pool.job.receive(deadline - time.monotonic())):
        if isinstance(received.message, Report):
            pool.job.send(Shutdown(), [received.index])
    _let_writes_end(pool, set(pool.job.alive))
    pool.kill()


def _let_writes_end(pool: Pool, ended: set[int]) -> set[int]:
    """Returns the ranks that have ended or halted by then."""
    ended, sizes = set(ended), dict[int, dict[str, int]]()
    changed = dict.fromkeys(pool.job.alive, time.monotonic())

    def is_writing(rank: int) -> bool:
        waits = any(call.rank == rank and call.waits for call in pool.matcher.pending())
        is_at_work = sizes.get(rank) and not (waits or rank in ended)
        quiet = _QUIET_AT_WORK if is_at_work else _QUIET if sizes.get(rank) else _LOOK_EVERY
        return rank not in sizes or time.monotonic() - changed[rank] <= quiet

    while any(map(is_writing, pool.job.alive)):
        pool.job.send(ListWrites())
        deadline = time.monotonic() + _LOOK_EVERY
        while received := pool.job.receive(deadline - time.monotonic()):
            pool.matcher.read(rank := received.index, received.journal)
            if isinstance(received.message, Report | Exited):
                ended.add(rank)
            elif isinstance(received.message, Writes) and received.message.sizes != sizes.get(rank):
                sizes[rank], changed[rank] = received.message.sizes, time.monotonic()
        pool.job.give_up_on_silent_servers(min(changed.values()), _QUIET_AT_WORK)
    return ended


def forward_signals(send: Callable[[int], object], more: list[str]) -> None:
    """Passes on the signals that torchrun does, and those by which a scheduler warns."""
    for name in {"SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", *more}:
        if signal.getsignal(number := getattr(signal, name)) is not signal.SIG_IGN:  # As by nohup.
            signal.signal(number, lambda number, _: send(number))
