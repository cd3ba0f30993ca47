"""What the ranks of a check tell each other. A mismatch is raised on all, so that none waits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shardcheck.oracle.findings import Difference, Evidence, Findings
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.rules import pitfalls, report
from shardcheck.oracle.tensors import NotChecked, ParityError
from shardcheck.parallelisms.fsdp2.errors import facts_of_error
from shardcheck.protocol.channel import decode, encode
from shardcheck.protocol.wording import first_line
from shardcheck.world import World

_PORTION = 2**21
"""Elements. Every rank's copy of a large model would not fit in memory at once."""


def exchange_or_raise(
    world: World, found: Difference | None, when: str, value: Any = None
) -> list[Any]:
    """Exchange `value`. If any rank has found a difference, every rank raises the first one."""
    __tracebackhide__ = True
    ranks = world.exchange([found and encode(replace(found, rank=world.rank)), value])
    for text, _ in ranks:
        raise_if(decode(text) if text else None, when)
    return [value for _, value in ranks]


def raise_if(found: Difference | None, when: str, evidence: Evidence | None = None) -> None:
    """Raises for a difference that every rank has worked out from the same data."""
    __tracebackhide__ = True
    if found:
        text = report(found, evidence, when)
        raise ParityError(text) if found.is_fault else NotChecked(f"not checked: {text}")


def exchange_each(
    world: World, sizes: Mapping[str, int], own: Callable[[str], Any]
) -> Iterator[tuple[str, list[Any]]]:
    """Yields each name with every rank's value for it. All ranks must read to the end."""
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


@contextmanager
def errors_explained(
    world: World, when: str, facts_for: Callable[[Exception], dict[Fact, Any]]
) -> Iterator[None]:
    """An error that a known pitfall may have caused is reported with that, on this rank alone."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        evidence = Evidence([Findings(facts=facts_for(error) | facts_of_error(error))])
        if not pitfalls(evidence):
            raise
        text = first_line(str(error))
        kind: type = ParityError
        if not isinstance(error, ParityError):
            text = f"torch raised {type(error).__name__}: {text}"
        if type(error).__module__ == "builtins":  # Code that expects torch's error still gets one.
            kind = type(kind.__name__, (kind, type(error)), {"__module__": kind.__module__})
        raise kind(report(Difference(Kind.ERROR, text, world.rank), evidence, when)) from error
