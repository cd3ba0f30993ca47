"""What the controller and the ranks say to each other in `shardcheck resume`."""

from dataclasses import dataclass, field

from shardcheck.protocol.messages import Message


@dataclass
class BatchDigest(Message):
    """What one rank read for one step."""

    digest: str = ""
    """Of all that entered its models. Empty if no hook saw that."""
    opening: str = ""
    """The same of the first input alone. What follows may be drawn during the step."""
    rows: list[int] = field(default_factory=list)
    """A checksum of each sample of the first input."""
    indices: list[int] = field(default_factory=list)
    """In its dataset, of the last batch that a loader gave."""
    place: int = 0
    """That batch's number in its epoch."""
    is_drawn: bool = False
    """Whether the global generators chose it."""


@dataclass
class Paused(Message):
    """A rank is about to take an optimizer's step, and waits for `Proceed`."""

    step: int
    saving: str
    """`optimizer` or `weights`, if their state has been asked for since the last step."""
    batch: BatchDigest
    rate: float | None
    probes: list[str]
    """In hexadecimal, some bytes that a file with the current weights would have."""
    elements: int
    has_optimizer_state: bool


@dataclass
class Proceed(Message):
    """Ends the pause of all ranks, and says what they record next."""

    records_state: bool = False
    records_step: bool = False
    stops: bool = False
