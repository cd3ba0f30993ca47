"""The journal's format: what a rank appends as it communicates, one JSON line for each event."""

import json
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

Owner = Literal["test", "fixture", "wide fixture"]
"""A wide fixture is one that outlives its test."""


@dataclass
class Call:
    """One collective, send or receive, as one rank issued it."""

    op: str
    group: str
    members: list[int]
    """The group's global ranks."""
    dtype: str = ""
    shapes: list[list[int]] = field(default_factory=list)
    """This rank's contribution; for a receive, its buffer."""
    options: str = ""
    """The reduce op or root, as shown to people."""
    contract: str = ""
    """What must be equal on every rank that takes part."""
    sends: list[int] = field(default_factory=list)
    receives: list[int] = field(default_factory=list)
    """For an all-to-all, the number of elements to and from each member."""
    peer: int | None = None
    tag: int = 0
    unit: str = ""
    """The `fully_shard` unit that issued it, if any."""
    where: str = ""
    handling: str = ""
    """The exception that was in flight, for a call in an `except` or `finally` block."""
    layouts: list[list[int]] = field(default_factory=list)
    """Shapes that must equal the other ranks', unless one of the two is flat."""
    timeout: float = math.inf
    """Seconds, its group's or its own."""
    owner: Owner = "test"
    left_by: str = ""
    """The earlier test that left the calling thread running."""
    needs: str = ""
    """The capability that this form of the call takes, if not every library has it."""
    after: list[int] | None = None
    """The rank's earlier calls that must end on the device before this one can start."""
    is_on_device: bool = False

    def __str__(self) -> str:
        tensors = self.dtype + "".join(map(str, self.shapes))
        return f"{self.op}({', '.join(filter(None, [tensors, self.options]))})"


class Issued(NamedTuple):
    """The rank made a call. Later events name it by its number."""

    number: int
    call: Call


class Refused(NamedTuple):
    """The library raised, so the call needs no partner."""

    number: int


class Waiting(NamedTuple):
    """The rank blocks until the call completes."""

    number: int
    threads: int
    """The number of the rank's other threads that may yet issue a collective."""
    timeout: float = math.inf


class Threads(NamedTuple):
    """During a wait, the number of those threads has changed."""

    number: int
    threads: int


class Resumed(NamedTuple):
    """The wait is over."""

    number: int


class GaveUp(NamedTuple):
    """The wait raised, as on its time-out. The call may still get partners, and needs none."""

    number: int


class Stalled(NamedTuple):
    """The host has stood still, perhaps in a read. Any later event ends that."""

    behind: list[int]
    """The calls that a read would wait for. Empty once the host has moved."""
    threads: int = 0
    is_long: bool = False
    """Whether it is no longer likely to be busy with something else."""


Event = Issued | Refused | Waiting | Threads | Resumed | GaveUp | Stalled
_EVENTS = {event.__name__: event for event in get_args(Event)}


def encode(event: Event) -> bytes:
    fields = [event.number, *vars(event.call).values()] if isinstance(event, Issued) else event
    return f"{json.dumps([type(event).__name__, *fields])}\n".encode()


def decode(lines: str) -> list[Event]:
    # One parse for all lines, because the next phase waits for this.
    return [
        Issued(number, Call(*rest)) if name == "Issued" else _EVENTS[name](number, *rest)
        for name, number, *rest in json.loads(f"[{','.join(lines.splitlines())}]")
    ]
