"""A call as the controller knows it."""

from dataclasses import dataclass
from typing import NamedTuple

from shardcheck.protocol.journal import Call, Waiting


class Route(NamedTuple):
    """Sends and receives pair up in order on each of these."""

    group: str
    receiver: int | None
    tag: int
    sender: int | None
    """The sender's rank, or None for a receive from any source."""


Key = Route | tuple[object, ...]


@dataclass(eq=False)
class Entry:
    """A call in its queue."""

    rank: int
    number: int
    call: Call
    key: Key
    wait: Waiting | None = None
    given_up: bool = False


Meeting = tuple[Entry, ...]
"""The calls that match each other, one of each partner."""
