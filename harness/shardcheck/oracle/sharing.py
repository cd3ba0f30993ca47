"""What the ranks of a check tell each other. A mismatch is raised on all, so that none waits."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardcheck.oracle.compare import ParityError
from shardcheck.world import World

_PORTION = 2**21
"""Elements. Every rank's copy of a large model would not fit in memory at once."""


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


def exchange_each(
    world: World, sizes: Mapping[str, int], own: Callable[[str], Any]
) -> Iterator[tuple[str, list[Any]]]:
    """Each name, with every rank's value for it. All ranks must read to the end."""
    portions: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room or not portions:
            portions.append([])
            room = _PORTION
        portions[-1].append(name)
        room -= size
    for names in portions:
        ranks = world.exchange([own(name) for name in names])
        yield from zip(names, map(list, zip(*ranks, strict=True)), strict=True)
