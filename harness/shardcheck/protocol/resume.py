"""What the controller and the ranks say to each other in `shardcheck resume`."""

from dataclasses import dataclass, field

from shardcheck.protocol.messages import Choice, Message


@dataclass
class BatchDigest(Message):
    """What one rank read for one step."""

    digests: list[str] = field(default_factory=list)
    """A digest of each tensor that entered the models. It is empty if no hook saw them."""
    rows: list[int] = field(default_factory=list)
    """A checksum of each sample of the first input."""
    indices: list[int] = field(default_factory=list)
    """The dataset's indices of the last batch that a loader gave."""
    place: int = 0
    """The number of that batch in its epoch."""
    is_drawn: bool = False
    """Whether the global generators chose it."""


class Saving(Choice):
    """The most that has been asked for since the last step."""

    NOTHING = ""
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"


@dataclass
class NextStep(Message):
    """What a rank says as it pauses before an optimizer's step."""

    saving: Saving
    batch: BatchDigest
    rate: float | None
    probes: list[str]
    """Some bytes that a file with the current weights would have, in hexadecimal."""
    elements: int
    has_optimizer_state: bool
    number: int = 0
    optimizer: int = 0
    """Counted in the order of their first steps."""
    epochs: int = 0
    has_renamed: bool = False
    """Whether a file or a folder has been renamed since the last step."""


@dataclass
class RecordStep(Message):
    """Record the step that follows the pause."""

    follows_a_save: bool


@dataclass
class RecordResume(Message):
    """Pause before each step, and leave the records in `folder`."""

    folder: str
    name: str = ""
    follows: list[str] = field(default_factory=list)
    """The names of the first run's records, one for each step after its save."""
    jitter: float = 0.0
    cuts_at: int = 0
    """If this is not 0, the next save kills the rank once a file has so many bytes."""
    cuts_weights: bool = False
    """Whether that may be a save of the weights alone."""
