"""pdb on a rank, with pytest's terminal as its console."""

import io
import pdb
import sys
from types import TracebackType
from typing import Any

from shardcheck.protocol import Channel


class Terminal(io.TextIOBase):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def write(self, text: str) -> int:
        self._channel.send("debugger", text=text, wants_line=False)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        self._channel.send("debugger", text="", wants_line=True)
        return str(self._channel.receive()["text"])


class Debugger:
    def __init__(self, channel: Channel, rank: int) -> None:
        self._terminal = Terminal(channel)
        self._rank = rank

    def post_mortem(self, traceback: TracebackType) -> None:
        debugger = self._open()
        debugger.reset()
        debugger.interaction(None, traceback)

    def set_trace(self, *args: Any, **kwargs: Any) -> None:
        self._open().set_trace(sys._getframe(1))

    def _open(self) -> pdb.Pdb:
        terminal: Any = self._terminal
        debugger = _Pdb(stdin=terminal, stdout=terminal, nosigint=True)
        debugger.prompt = f"(Pdb rank {self._rank}) "
        return debugger


class _Pdb(pdb.Pdb):
    def get_stack(self, frame: Any, traceback: Any) -> Any:
        """After a failure, start in the innermost frame that does not hide itself."""
        stack, index = super().get_stack(frame, traceback)
        while frame is None and index and stack[index][0].f_locals.get("__tracebackhide__"):
            index -= 1
        return stack, index
