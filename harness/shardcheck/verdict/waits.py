"""The graph of who waits for whom."""

from collections.abc import Iterable, Set

from shardcheck.verdict.matching import Pending


def deadlocked(pending: Iterable[Pending], gone: Set[int]) -> list[Pending]:
    """The waits that can never end: on a rank that is `gone`, in a cycle, or behind either.

    A wait on a rank that is still working is not among them, however slow that rank is.
    """
    pending = list(pending)
    stuck = {wait.rank: wait for wait in pending if wait.blocked and wait.rank not in gone}

    def is_hopeless(wait: Pending) -> bool:
        on_device = wait.call.after is not None
        lost = {rank for rank, own in stuck.items() if on_device or not own.host_may_go_on}
        return _needs_any_of(wait, lost | gone)

    # Any call that can still complete may run a callback, which issues another.
    while hopeful := stuck.keys() & {call.rank for call in pending if not is_hopeless(call)}:
        for rank in hopeful:
            del stuck[rank]
    return list(stuck.values())


def unmatchable(pending: Iterable[Pending], gone: Set[int]) -> list[Pending]:
    """Calls, waited for or not, whose partner is gone."""
    return [call for call in pending if _needs_any_of(call, gone)]


def _needs_any_of(wait: Pending, lost: Set[int]) -> bool:
    return wait.missing <= lost if wait.needs_only_one else bool(wait.missing & lost)


def cycle(pending: Iterable[Pending]) -> list[Pending]:
    """Ranks of which each needs the next, and the last needs the first; empty if there are none."""
    calls: dict[int, Pending] = {}
    for call in pending:
        calls.setdefault(call.rank, call)
    while ends := [rank for rank, call in calls.items() if not call.missing & calls.keys()]:
        for rank in ends:
            del calls[rank]
    if not calls:
        return []
    path = [min(calls)]
    while (following := min(calls[path[-1]].missing & calls.keys())) not in path:
        path.append(following)
    return [calls[rank] for rank in path[path.index(following) :]]
