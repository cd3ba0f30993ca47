"""What the controller and the ranks say to each other in `shardcheck compare`."""

from dataclasses import dataclass

from shardcheck.protocol.messages import Message

RANKS = "ranks"
"""The name of the judged run's records."""


@dataclass(frozen=True)
class Replay(Message):
    """How a run of the reference gets the ranks' data. By default their batches are joined."""

    share: int | None = None
    """If set, the reference gets only this share of the data."""
    in_turn: bool = False
    at_entry: bool = False
    """Whether data is taken as it enters the model, as it comes from no loader or upload."""
    devices: int = 0
    """How many it is told of, as some scripts insist on several."""
    jitter: float = 0.0
    traced: str = ""
    elements: tuple[tuple[int, ...], ...] = ()
    """A parameter and some of its elements, to keep of each backward's gradient."""


@dataclass
class RecordComparison(Message):
    """Record each step. With a `replay`, the rank is the reference's."""

    folder: str
    name: str = RANKS
    replay: Replay | None = None


@dataclass
class TakesTurns(Message):
    """The reference has stopped, as it takes as many microbatches as all ranks together."""
