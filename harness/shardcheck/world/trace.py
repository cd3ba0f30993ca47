"""`record_collectives`: a test's own record of what its rank issued."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardcheck.protocol.journal import Call
from shardcheck.world.journal import journal


class Trace(list[Call]):
    """Collectives in the order they were issued. `str()` gives one a line, for snapshots."""

    def note(self, text: str) -> None:
        """Mark a moment, such as the start of backward."""
        self.append(Call(f"-- {text}", "", []))

    def of(self, op: str) -> "Trace":
        return Trace(call for call in self if call.op == op)

    @property
    def units(self) -> list[str]:
        return [call.unit for call in self]

    def __str__(self) -> str:
        lines = (f"{call} {call.unit}".rstrip() if call.members else call.op for call in self)
        return "".join(f"{line}\n" for line in lines)


_traces: list[Trace] = []


@contextmanager
def record_collectives() -> Iterator[Trace]:
    """Record the collectives that this rank issues inside the block."""
    if journal.descriptor is None:
        raise RuntimeError("record_collectives() works on a rank: ask for the `world` fixture")
    _traces.append(trace := Trace())
    try:
        yield trace
    finally:
        _traces[:] = [other for other in _traces if other is not trace]


def add_to_open_traces(call: Call) -> None:
    for trace in _traces:
        trace.append(call)
