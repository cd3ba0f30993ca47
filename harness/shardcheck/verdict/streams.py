"""Which calls can end on their devices, whatever the hosts are doing.

A call can end only once every partner's call can start. It can start only once those before it on
its stream have ended. So a cycle in that graph is a deadlock.
"""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from shardcheck.verdict.entry import Entry, Meeting


class StreamGraph:
    """Holds just the calls that have not ended."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int], Entry] = {}
        self._meetings: dict[Entry, Meeting] = {}
        self._behind: dict[Entry, list[Meeting]] = {}
        """Each meeting that cannot end yet, under one call that it waits for."""

    def add(self, entry: Entry) -> None:
        if entry.call.after is not None:
            self._open[entry.rank, entry.number] = entry

    def meet(self, meeting: Meeting) -> None:
        """All partners have made their calls, or the call needs none any more."""
        due = [tuple(entry for entry in meeting if (entry.rank, entry.number) in self._open)]
        self._meetings |= dict.fromkeys(due[0], due[0])
        while due:
            meeting = due.pop()
            if first := next((before for e in meeting for before in self._before(e)), None):
                self._behind.setdefault(first, []).append(meeting)
                continue
            for entry in meeting:
                if self._open.pop((entry.rank, entry.number), None):
                    del self._meetings[entry]
                    due += self._behind.pop(entry, ())

    def _before(self, entry: Entry) -> list[Entry]:
        return self._open_among(entry.rank, entry.call.after or ())

    def _open_among(self, rank: int, numbers: Iterable[int]) -> list[Entry]:
        return [entry for number in numbers if (entry := self._open.get((rank, number)))]

    def cycle(self) -> list[tuple[Entry, Entry]]:
        """Returns a cycle of waits on the devices.

        Each call is paired with the earlier one that it waits for, whose partner is in the next
        pair.
        """
        edges = {
            (meeting, self._meetings[before]): (entry, before)
            for entry, meeting in self._meetings.items()
            for before in self._before(entry)
            if before in self._meetings
        }
        graph = TopologicalSorter[Meeting]()
        for meeting, earlier in edges:
            graph.add(earlier, meeting)
        try:
            graph.prepare()
        except CycleError as error:
            return [edges[pair] for pair in pairwise(error.args[1])]
        return []

    def running(self, rank: int, numbers: Iterable[int]) -> Iterator[Entry]:
        """The calls at the heads of the streams that these calls of one rank are on."""
        due, seen = self._open_among(rank, numbers), set[Entry]()
        while due:
            if (entry := due.pop()) not in seen:
                seen.add(entry)
                due += (earlier := self._before(entry))
                yield from () if earlier else [entry]

    def late_partners(self, entry: Entry) -> set[int]:
        """Returns the partners that have made their call, but whose device cannot start it yet."""
        return {other.rank for other in self._meetings.get(entry, ()) if self._before(other)}
