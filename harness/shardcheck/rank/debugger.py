"""pdb on a rank, with the controller's terminal as its console."""

import io
import pdb
from types import TracebackType
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import DebuggerInput, DebuggerOutput


class RemoteTerminal(io.TextIOBase):
    """A file that writes to and reads from the controller's terminal."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def write(self, text: str) -> int:
        self._channel.send(DebuggerOutput(text, wants_input=False))
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        self._channel.send(DebuggerOutput("", wants_input=True))
        return self._channel.expect(DebuggerInput).text


def connect_debuggers(channel: Channel, rank: int) -> None:
    """A rank has no terminal, so any `Pdb`, as that of `dist.breakpoint`, would quit at once."""
    terminal = RemoteTerminal(channel)

    def initialise(original: Any, debugger: pdb.Pdb, *args: Any, **options: Any) -> None:
        if len(args) > 1 or options.get("stdin") or options.get("stdout"):
            return original(debugger, *args, **options)  # It has a console of its own.
        options.update(stdin=terminal, stdout=terminal)
        original(debugger, *args, **options)
        debugger.prompt = f"(Pdb rank {rank}) "

    patches.wrap(Reason.DEBUGGER, pdb.Pdb, "__init__", initialise)


def post_mortem(traceback: TracebackType) -> None:
    debugger = _PostMortemPdb(nosigint=True)
    debugger.reset()
    debugger.interaction(None, traceback)


class _PostMortemPdb(pdb.Pdb):
    """Starts in the innermost frame that does not hide itself."""

    def get_stack(self, frame: Any, traceback: Any) -> Any:
        stack, index = super().get_stack(frame, traceback)
        while index and stack[index][0].f_locals.get("__tracebackhide__"):
            index -= 1
        return stack, index
