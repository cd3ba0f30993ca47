"""Pairs up the collectives that the ranks recorded, and keeps those that have no partner yet."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from shardcheck.protocol.journal import Call, Issued, Refused, Resumed, Waiting, decode


@dataclass(eq=False)
class Entry:
    """A call in its queue."""

    rank: int
    call: Call
    key: tuple[object, ...]


@dataclass(frozen=True)
class Pending:
    """A call that some of its partners have not made."""

    rank: int
    missing: frozenset[int]
    call: Call = field(hash=False)
    waits: bool
    blocked: bool
    """It waits, and has no other thread that could issue a collective."""

    @property
    def needs_only_one(self) -> bool:
        return self.call.op == "recv" and self.call.peer is None


class Matcher:
    """Reads the ranks' journals, and matches each call with its partners'."""

    def __init__(self) -> None:
        self.completed = 0
        self.last: dict[int, Call] = {}
        # Calls pair up in order: per group, or per sender, receiver and tag.
        self._queues: dict[tuple[object, ...], dict[int, deque[Entry]]] = {}
        self._unpaired: dict[tuple[int, int], Entry] = {}
        self._waits: dict[int, dict[int, int]] = defaultdict(dict)

    def read(self, rank: int, journal: str) -> None:
        for event in decode(journal) if journal else ():
            match event:
                case Issued(number, call):
                    self._add(rank, number, call)
                case Waiting(number, threads):
                    self._waits[rank][number] = threads
                case Resumed(number):
                    self._waits[rank].pop(number, None)
                case Refused(number):
                    self._withdraw(rank, number)

    def _add(self, rank: int, number: int, call: Call) -> None:
        key: tuple[object, ...] = (call.group, *call.members)
        if call.op == "new_group":  # Two groups of one name would share their keys in the store.
            key = (call.group,)
        elif call.op == "send":
            key = (call.group, "pair", rank, call.peer, call.tag)
        elif call.op == "recv":
            key = (call.group, "pair", call.peer, rank, call.tag)
        self.last[rank] = call
        entry = self._unpaired[rank, number] = Entry(rank, call, key)
        self._queues.setdefault(key, defaultdict(deque))[rank].append(entry)

    def _withdraw(self, rank: int, number: int) -> None:
        self._waits[rank].pop(number, None)
        if entry := self._unpaired.pop((rank, number), None):
            self._queues[entry.key][rank].remove(entry)

    def _pair_up(self) -> None:
        if not self._unpaired:
            return
        paired: set[Entry] = set()
        for queues in self._queues.values():
            while heads := [queue[0] for queue in queues.values() if queue]:
                if _partners(heads[0]) - {head.rank for head in heads} or _disagree(heads):
                    break
                paired.update(queues[head.rank].popleft() for head in heads)
                self.completed += 1
        for key, queues in self._queues.items():
            if key[1:3] == ("pair", None):  # Receives from any source take the sends left over.
                for receive, send in zip([*queues[_receiver(key)]], self._sends(key), strict=False):
                    for entry in (receive, send):
                        self._queues[entry.key][entry.rank].remove(entry)
                        paired.add(entry)
        if paired:
            self._unpaired = {key: e for key, e in self._unpaired.items() if e not in paired}

    def _sends(self, wanted: tuple[object, ...]) -> list[Entry]:
        """Which one a receive took is unknown, so those whose sender moved on come first."""
        waited_for = {self._unpaired.get((r, n)) for r, waits in self._waits.items() for n in waits}
        sends = [
            entry
            for key, queues in self._queues.items()
            if key[:2] == wanted[:2] and key[3:] == wanted[3:]
            for queue in queues.values()
            for entry in queue
            if entry.call.op == "send"
        ]
        return sorted(sends, key=waited_for.__contains__)

    def mismatch(self) -> dict[int, Call]:
        """Each rank's part in the first collective on which they disagree; empty if none."""
        self._pair_up()
        for queues in self._queues.values():
            heads = [queue[0] for queue in queues.values() if queue]
            if _disagree(heads):
                return {head.rank: head.call for head in sorted(heads, key=lambda head: head.rank)}
        return {}

    def pending(self) -> list[Pending]:
        self._pair_up()
        if not self._unpaired:
            return []
        return sorted(self._pending(), key=lambda pending: (pending.rank, not pending.waits))

    def _pending(self) -> Iterator[Pending]:
        places = {
            entry: place
            for queues in self._queues.values()
            for queue in queues.values()
            for place, entry in enumerate(queue)
        }
        for (rank, number), entry in self._unpaired.items():
            queues = self._queues[entry.key]
            missing = {p for p in _partners(entry) if len(queues.get(p, ())) <= places[entry]}
            if missing:
                threads = self._waits[rank].get(number)
                yield Pending(
                    rank, frozenset(missing), entry.call, threads is not None, threads == 0
                )


def _receiver(key: tuple[object, ...]) -> int:
    receiver = key[3]
    assert isinstance(receiver, int)
    return receiver


def _partners(entry: Entry) -> set[int]:
    peer = entry.call.peer
    return set(entry.call.members) if peer is None else {entry.rank, peer}


def _disagree(heads: list[Entry]) -> bool:
    if len({head.call.contract for head in heads}) > 1:
        return True
    splits = [(head.call.members.index(head.rank), head.call) for head in heads if head.call.sends]
    return any(a.sends[j] != b.receives[i] for i, a in splits for j, b in splits)
