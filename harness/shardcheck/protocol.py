"""What pytest, the template and the ranks say to each other: lines of JSON, never pickles."""

import json
import signal
import socket
from collections import deque
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", 0)
"""Makes a rank write its stacks, even while it holds the GIL."""

_ENCODER = json.JSONEncoder(default=str)


def encode(message: Message) -> bytes:
    return f"{_ENCODER.encode(message)}\n".encode()


class Channel:
    """One end of a conversation. Every message has a `kind`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.inbox: deque[Message] = deque()
        self._partial = bytearray()
        self._held = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, kind: str, /, **fields: Any) -> None:
        self.hold(kind, **fields)
        self.flush()

    def hold(self, kind: str, /, **fields: Any) -> None:
        """Send this with the next message, so that the other end wakes once for both."""
        self._held += encode({**fields, "kind": kind})

    def flush(self) -> None:
        if lines := self._held:
            self._held = b""
            self.connection.sendall(lines)

    def fill(self) -> None:
        """Read once into `inbox`. Raises `EOFError` when the other end is gone."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError as error:
            raise EOFError(str(error)) from error
        if not data:
            raise EOFError("the connection was closed")
        self._partial += data
        if b"\n" in data:
            lines, _, self._partial = self._partial.rpartition(b"\n")
            self.inbox.extend(json.loads("[" + lines.decode().replace("\n", ",") + "]"))

    def receive(self) -> Message:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def close(self) -> None:
        self.connection.close()


@dataclass
class Endpoints:
    """What the template hands to a process that it starts."""

    channel: Channel
    journal: int
    """A descriptor for the record of collectives, which outlives a crash."""
    stacks: int
    """A descriptor for `faulthandler`."""
    folder: str
    """Scratch space shared with the rest of the pool, and removed with it."""


@dataclass
class Seat:
    """One rank's place in its pool."""

    backend: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    devices: list[int]
    init_group: bool = True
    store: list[Any] | None = None
    """Under torchrun: the host, port and a prefix for its store."""
    address: str = "127.0.0.1"
    """Where the others can reach rank 0."""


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

    def __str__(self) -> str:
        tensors = self.dtype + "".join(map(str, self.shapes))
        return f"{self.op}({', '.join(filter(None, [tensors, self.options]))})"


@dataclass
class Report:
    """How one phase of one test went on one rank."""

    outcome: str
    """passed, failed, skipped, xfailed, xpassed, xpassed_strict, or uncollected."""
    message: str = ""
    """The exception, or the reason for a skip or xfail."""
    where: str = ""
    traceback: str = ""
    sections: list[list[str]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    snapshots: list[list[Any]] = field(default_factory=list)
    worst_error: float | None = None
    tolerance_used: float | None = None
    threads: int = 0
    """Other threads that may yet issue a collective."""
    stops_session: bool = False

    def as_message(self) -> Message:
        """Most fields are mostly empty, and each is encoded and parsed twice."""
        return {name: value for name, value in vars(self).items() if value != _BLANK[name]}


_BLANK = vars(Report(""))
