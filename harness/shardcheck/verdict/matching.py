"""Pairs up the collectives that the ranks recorded, and keeps those that have no partner yet."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardcheck.protocol.journal import (
    Call,
    GaveUp,
    Issued,
    Refused,
    Resumed,
    Stalled,
    Threads,
    Waiting,
    decode,
)
from shardcheck.verdict.crossing import Crossings
from shardcheck.verdict.entry import Entry, Key, Route
from shardcheck.verdict.streams import StreamGraph


@dataclass(frozen=True)
class Pending:
    """A call that some of its partners have not made."""

    rank: int
    missing: frozenset[int]
    call: Call = field(hash=False)
    waits: bool
    blocked: bool
    """Whether the rank waits, and has no other thread that could issue a collective."""
    timeout: float
    """Seconds after which the library raises, partners or not."""
    host_may_go_on: bool = False
    """Whether only the rank's device is known to wait, so that its host might yet make a call."""

    @property
    def needs_only_one(self) -> bool:
        return self.call.op == "recv" and self.call.peer is None


class Matcher:
    """Reads the ranks' journals, and matches each call with its partners'."""

    def __init__(self) -> None:
        self._queues: dict[Key, dict[int, deque[Entry]]] = {}
        self._unpaired: dict[tuple[int, int], Entry] = {}
        self._changed: dict[Key, None] = {}
        self._mismatches: dict[Key, list[Entry]] = {}
        self._streams, self._stalls = StreamGraph(), dict[int, Stalled]()
        self.running: list[int] | None = None
        """The ranks that a dry run really runs. Only they count as partners."""
        self.begin_test()

    def begin_test(self) -> None:
        """What is unmatched stays, since a wide fixture may answer it later."""
        self.completed, self._crossings = 0, Crossings()
        self.last: dict[int, Call] = {}
        self.leaked_calls: dict[int, Call] = {}
        """For each rank, a call from a thread that an earlier test left running."""
        self.library_raised = False
        """Whether a wait ended in an error, after which its group may be unusable."""

    def read(self, rank: int, journal: str) -> None:
        for event in decode(journal) if journal else ():
            if isinstance(event, Stalled):
                self._stalls[rank] = event
                continue
            if not isinstance(event, Threads):
                self._stalls.pop(rank, None)
            self.library_raised |= isinstance(event, GaveUp)
            entry = self._unpaired.get((rank, event.number))
            match event:
                case Issued(number, call):
                    self._add(Entry(rank, number, call, _key_of(rank, call)))
                case Waiting() if entry:
                    entry.wait = event
                case Threads(number, threads) if entry and entry.wait:
                    entry.wait = Waiting(number, threads, entry.wait.timeout)
                case Resumed() | GaveUp() if entry:
                    entry.wait, entry.given_up = None, isinstance(event, GaveUp)
                    self._streams.meet((entry,) if entry.given_up else ())
                case Refused() if entry:
                    self._streams.meet((entry,))
                    self._remove(entry)
                    self._changed[entry.key] = None

    def _add(self, entry: Entry) -> None:
        self.last[entry.rank] = entry.call
        self._streams.add(entry)
        if entry.call.left_by:
            self.leaked_calls[entry.rank] = entry.call
        self._unpaired[entry.rank, entry.number] = entry
        self._queues.setdefault(entry.key, defaultdict(deque))[entry.rank].append(entry)
        self._changed[entry.key] = None

    def _remove(self, entry: Entry) -> None:
        del self._unpaired[entry.rank, entry.number]
        queues = self._queues[entry.key]
        queues[entry.rank].remove(entry)
        if not any(queues.values()):
            del self._queues[entry.key]

    def _heads(self, key: Key) -> list[Entry]:
        return [queue[0] for queue in self._queues.get(key, {}).values() if queue]

    def _pair_up(self) -> None:
        changed, self._changed = self._changed, {}
        for key in changed:
            self._mismatches.pop(key, None)
            while (heads := self._heads(key)) and not self._is_mismatch(key, heads):
                if self._partners(heads[0]) - {head.rank for head in heads}:
                    break
                self._complete(heads)
        # Receives from any source take the sends that are left over.
        for key in {Route(*key[:3], None) for key in changed if isinstance(key, Route)}:
            self._mismatches.pop(key, None)
            while (heads := self._heads(key)) and (send := self._send_for(heads[0], key)):
                if self._is_mismatch(key, [*heads, send]):
                    break
                self._complete([*heads, send])

    def _send_for(self, receive: Entry, route: Route) -> Entry | None:
        """Which one it took is unknown, so take one that fits, and whose sender has moved on."""
        routes = (Route(*route[:3], sender) for sender in receive.call.members)
        sends = [head for key in routes for head in self._heads(key) if head.call.op == "send"]
        return min(sends, key=lambda s: (_disagree([receive, s]), bool(s.wait)), default=None)

    def _is_mismatch(self, key: Key, heads: list[Entry]) -> bool:
        if disagree := _disagree(heads):
            self._mismatches[key] = heads
        return disagree

    def _complete(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._remove(entry)
        self._streams.meet(meeting := tuple(entries))
        self._crossings.take(meeting)
        self.completed += 1

    def mismatch(self) -> dict[int, Call]:
        """Returns each rank's part in the first collective on which they disagree, or nothing."""
        self._pair_up()
        heads = next(iter(self._mismatches.values()), [])
        return {head.rank: head.call for head in sorted(heads, key=lambda head: head.rank)}

    def crossed(self) -> dict[int, tuple[Call, Call]]:
        self._pair_up()
        return self._crossings.found

    def cycle_on_devices(self) -> list[tuple[Entry, Entry]]:
        self._pair_up()
        return self._streams.cycle()

    def fault(self) -> object:
        """Something true, and equal from one look to the next, if the calls cannot all be right."""
        return self.mismatch() or self.crossed() or self.cycle_on_devices()

    def _partners(self, entry: Entry) -> set[int]:
        peer = entry.call.peer
        partners = entry.call.members if peer is None else [entry.rank, peer]
        return set(partners) if self.running is None else set(self.running).intersection(partners)

    def pending(self) -> list[Pending]:
        self._pair_up()
        return sorted(self._pending(), key=lambda pending: (pending.rank, not pending.waits))

    def _pending(self) -> Iterator[Pending]:
        places = {
            entry: place
            for queues in self._queues.values()
            for queue in queues.values()
            for place, entry in enumerate(queue)
        }
        stalls = {
            entry: stall
            for rank, stall in self._stalls.items()
            for entry in self._streams.running(rank, stall.behind)
        }
        for entry in dict.fromkeys([*self._unpaired.values(), *stalls]):
            missing = self._streams.late_partners(entry)
            if (place := places.get(entry)) is not None:
                queues = self._queues[entry.key]
                missing = {p for p in self._partners(entry) if len(queues.get(p, ())) <= place}
            if missing and not entry.given_up:
                yield _pending(entry, frozenset(missing), stalls.get(entry))


def _pending(entry: Entry, missing: frozenset[int], stall: Stalled | None) -> Pending:
    call, wait = entry.call, entry.wait
    if stall and not wait:
        blocked = stall.threads == 0
        return Pending(entry.rank, missing, call, True, blocked, call.timeout, not stall.is_long)
    timeout = min(call.timeout, wait.timeout) if wait else call.timeout
    blocked = wait is not None and wait.threads == 0
    return Pending(entry.rank, missing, call, bool(wait), blocked, timeout)


def _key_of(rank: int, call: Call) -> Key:
    match call.op:
        case "send":
            return Route(call.group, call.peer, call.tag, rank)
        case "recv":
            return Route(call.group, rank, call.tag, call.peer)
        case "new_group":  # Two groups of one name would share their keys in the store.
            return (call.group,)
    return call.group, tuple(call.members)


def _disagree(heads: list[Entry]) -> bool:
    calls = {head.rank: head.call for head in heads}
    if len({call.contract for call in calls.values()}) > 1:
        return True
    layouts = zip(*(call.layouts for call in calls.values()), strict=False)
    return any(map(_shapes_differ, layouts)) or unequal_split(calls) is not None


def _shapes_differ(shapes: Sequence[list[int]]) -> bool:
    """Whether two shapes with as many elements conflict. A flat shape fits any other."""
    squeezed = {tuple(size for size in shape if size != 1) for shape in shapes}
    return sum(len(shape) > 1 and 0 not in shape for shape in squeezed) > 1


def unequal_split(calls: dict[int, Call]) -> tuple[int, int, int, int] | None:
    """Finds a sender and a receiver of an all-to-all that expect different numbers, with those."""
    places = {rank: call.members.index(rank) for rank, call in calls.items() if call.sends}
    for sender, i in places.items():
        for receiver, j in places.items():
            if (sent := calls[sender].sends[j]) != (received := calls[receiver].receives[i]):
                return sender, receiver, sent, received
    return None
