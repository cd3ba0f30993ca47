"""What the controller and the ranks that run a training script say to each other."""

from dataclasses import dataclass, field
from typing import Literal

from shardcheck.protocol.messages import Message

CHECKS = ("replicas", "finite", "optimizer", "batches")
"""Those that need no reference."""
PRESUMED = "presumed"
"""Stands for the group of a plain tensor, whose replicas only its values can show."""
KINDS = ("initial value", "input", "activation", "gradient", "clipping norm", "setting", "update")
"""What is compared in a step, in the order that it is computed."""


@dataclass
class RunScript(Message):
    """Run it as `__main__`, and check each optimizer step."""

    target: str
    is_module: bool
    arguments: list[str]
    ignored: list[str] = field(default_factory=list)
    """Some of `CHECKS`."""
    seed: int | None = None
    devices: int = 0
    """How many the script is told of, if more than it has ranks."""
    role: Literal["watch", "record", "follow"] = "watch"
    """A reference records its steps in `folder`. A run that follows is measured against them."""
    folder: str = ""
    steps: int | None = None
    """It is stopped after this many."""
    switched_off: list[str] = field(default_factory=list)
    """Of `dropout` and `shuffling`, where the runs cannot be given the same."""
    jitter: float = 0.0
    """Disturbs activations by this share, to see how far rounding can move the results."""


@dataclass
class Holding(Message):
    """One rank's part of a parameter. Values and gradients are given by their sum and norm."""

    group: str
    """Ranks that give the same one are replicas."""
    elements: int
    tolerance: float
    value: list[float]
    gradient: list[float] | None = None
    rate: float | None = None
    is_partial: bool = False
    """Whether the gradient is a DTensor whose sum is still to come."""


@dataclass
class Stepped(Message):
    """An optimizer has stepped. This is what it started from."""

    optimizer: int
    """Counted in the order of their first steps."""
    step: int
    where: str
    holdings: dict[str, Holding]
    fault: str = ""
    """One that this rank found by itself."""
    batch: str = ""
    """A digest. Empty if no data entered a model."""
    batch_elements: int = 0
    data_parallel: list[int] = field(default_factory=list)
    """The ranks with which DDP or FSDP averages."""
    forward_ops: list[str] = field(default_factory=list)
    """The collectives of the forward, other than FSDP2's."""
    communicated: bool = False
    """Whether the optimizer did."""
    hints: list[str] = field(default_factory=list)


@dataclass
class Noted(Message):
    """Something that was not checked, in words."""

    text: str


@dataclass
class Measure(Message):
    """How far one rank's part of a tensor is from the reference's."""

    kind: str
    name: str
    order: int
    """Its place in the model."""
    error: float
    allowed: float
    """By its dtype alone."""
    scale: float
    """The reference's largest element."""
    detail: str = ""
    ratio: float | None = None
    """If it is a multiple of the reference's."""
    hint: str = ""


@dataclass
class Reading(Message):
    """The samples that entered the model on one rank, in one step."""

    digest: str
    samples: int
    elements: int
    reference_samples: int
    reference_elements: int
    found: list[int] | None
    """Those of the reference's that it has. None if the shapes differ, as with padding."""
    has_others: bool
    shuffles: list[str] = field(default_factory=list)
    """A digest of each permutation that the rank has drawn."""
    reference_shuffles: list[str] = field(default_factory=list)
    splits_a_stream: bool = False


@dataclass
class Compared(Message):
    """What a rank has measured in this step since it last said so."""

    step: int
    measures: list[Measure] = field(default_factory=list)
    reading: Reading | None = None
    products: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """Over all gradients: the reference's squared, the two multiplied, and this rank's squared."""
    dtype: str = "float32"
    """The coarsest in play."""
    epsilon: float = 0.0
    numbers: dict[str, int] = field(default_factory=dict)
    """Sizes that a wrong ratio may equal, by their description."""
    obstacle: str = ""
    """Why nothing can be compared."""
    excuse: str = ""
    """Why a difference would show no fault."""
    dropout: Literal["", "replayed", "lost"] = ""
