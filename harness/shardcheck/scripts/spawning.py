"""A script that starts its own ranks, by `torch.multiprocessing`, gets ours in their place."""

import os
import pickle
import tempfile
from collections.abc import Callable
from multiprocessing import context, reduction, spawn
from pathlib import Path
from typing import Any

from shardcheck.protocol.scripts import Spawn, Spawned
from shardcheck.scripts.reporter import Reporter

_OWN = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class _Parent:
    """Queues and pipes ask it, as they are pickled, how a child gets their descriptors."""

    class DupFd:
        """Opened anew from the parent's."""

        def __init__(self, descriptor: int) -> None:
            self._path = f"/proc/{os.getpid()}/fd/{descriptor}"

        def detach(self) -> int:
            return os.open(self._path, os.O_RDWR)

    def duplicate_for_child(self, descriptor: int) -> int:
        return descriptor


class _FinishedContext:
    """What `join=False` returns."""

    def join(self, *_: Any, **__: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def start_ranks(
    reporter: Reporter, folder: str, call: Callable[..., Any], args: Any, size: int
) -> _FinishedContext:
    """Returns once they have all ended well."""
    descriptor, path = tempfile.mkstemp(dir=folder)
    context.set_spawning_popen(_Parent())  # type: ignore[arg-type]
    try:
        with open(descriptor, "wb") as file:
            reduction.dump((dict(os.environ), spawn.get_preparation_data("rank")), file)
            reduction.dump((call, args), file)
    finally:
        context.set_spawning_popen(None)
    reporter.send(Spawn(size, path))
    reporter.channel.expect(Spawned)
    return _FinishedContext()


def prepare(path: str, rank: int) -> Callable[[], object]:
    """Prepares a spawned child to run its function.

    It has the variables that the parent had set.
    """
    file = Path(path).open("rb")  # noqa: SIM115
    variables, preparation = pickle.load(file)
    os.environ.update({name: value for name, value in variables.items() if name not in _OWN})

    def call() -> object:
        spawn.prepare(preparation)
        with file:
            function, args = pickle.load(file)
        return function(rank, *args)

    return call
