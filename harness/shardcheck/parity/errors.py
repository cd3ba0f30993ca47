"""A mismatch is raised on every rank at once, so that none is left waiting."""

from typing import Any

from shardcheck.oracle.compare import ParityError
from shardcheck.world import World


def exchange_or_raise(world: World, problem: str | None, when: str, value: Any = None) -> list[Any]:
    """Exchange `value`. If any rank has a problem, every rank raises the first one."""
    __tracebackhide__ = True
    ranks = world.exchange([problem, value])
    for rank, (found, _) in enumerate(ranks):
        if found:
            raise ParityError(f"{when}, rank {rank}: {found}")
    return [value for _, value in ranks]


def raise_if(problem: str | None, when: str) -> None:
    """For a problem that every rank has worked out from the same data."""
    __tracebackhide__ = True
    if problem:
        raise ParityError(f"{when}: {problem}")
