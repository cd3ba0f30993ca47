"""How messages travel: lines of JSON over a socket, never pickles."""

import json
import signal
import socket
from collections import deque
from dataclasses import dataclass
from typing import Any, TypeVar

from shardcheck.protocol.messages import KINDS, Message

STACK_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", 0)
"""Makes a rank write its stacks, even while it holds the GIL."""

_KIND = "$message"
_Expected = TypeVar("_Expected", bound=Message)


def _to_json(value: object) -> object:
    """A user's value, as in `record_property`, may be anything, and crosses as text."""
    return (
        {_KIND: type(value).__name__, **vars(value)} if isinstance(value, Message) else str(value)
    )


def _from_json(fields: dict[str, Any]) -> object:
    if _KIND not in fields:
        return fields
    kind = KINDS[fields.pop(_KIND)]
    return kind(**fields | {name: choice(fields[name]) for name, choice in kind.choices.items()})


_ENCODER = json.JSONEncoder(default=_to_json, skipkeys=True)
_DECODER = json.JSONDecoder(object_hook=_from_json)


def encode(message: Message) -> str:
    return _ENCODER.encode(message)


def decode(line: str) -> Any:
    return _DECODER.decode(line)


class Channel:
    """One end of a connection between two processes."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.inbox: deque[Message] = deque()
        self._partial = bytearray()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message) -> None:
        self.connection.sendall(f"{encode(message)}\n".encode())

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
            self.inbox.extend(map(decode, lines.decode().split("\n")))

    def receive(self) -> Message:
        while not self.inbox:
            self.fill()
        return self.inbox.popleft()

    def expect(self, kind: type[_Expected]) -> _Expected:
        if not isinstance(message := self.receive(), kind):
            raise TypeError(f"expected the message {kind.__name__}, and got {message!r}")
        return message

    def close(self) -> None:
        self.connection.close()


@dataclass
class Endpoints:
    """What the fork server hands to a process that it starts."""

    channel: Channel
    journal: int
    """A descriptor for the record of collectives, which outlives a crash."""
    stacks: int
    """A descriptor for `faulthandler`."""
    folder: str
    """Scratch space shared with the rest of the job, and removed with it."""
