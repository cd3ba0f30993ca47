"""What the ranks of `shardcheck dry-run` tell the controller."""

from dataclasses import dataclass, field
from typing import Any

from shardcheck.protocol.messages import Message

KINDS = (
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "communication buffers",
    "optimizer temporaries",
    "kernels' temporaries",
    "cuBLAS's workspaces",
    "other",
)
"""The kinds of device memory that a report tells apart."""


@dataclass
class RecordUsage(Message):
    """Unless the rank `may_ask` for more ranks, it goes on without a peer that is not run."""

    capacity: int | None
    may_ask: bool
    card: str = "H100"


@dataclass
class NeedsRanks(Message):
    """The rank has stopped, since it takes values from one that does not run."""

    ranks: list[int]
    why: str


@dataclass
class UsesCompiler(Message):
    """The script has called `torch.compile`."""


@dataclass
class StepTaken(Message):
    """An optimizer has stepped."""

    number: int


@dataclass
class Growth(Message):
    """Device memory that each step keeps."""

    size: int
    made_at: str
    kept_at: str
    last_step: int | None = None
    """The one in which it would run out, if the capacity is known."""


@dataclass
class Usage(Message):
    """What one rank used. Sizes are in bytes."""

    steps: int
    peak: int
    reserved: int
    """The peak, had CUDA's caching allocator served the same requests."""
    moment: str
    """The moment of the peak, as in `in step 2, at train.py:9`."""
    at_peak: dict[str, int]
    largest: list[list[Any]]
    """At the peak: the size, the number of allocations, their kind and their line."""
    overflow: str
    """The first allocation that does not fit, in words. Empty if there is none."""
    timeline: list[list[int]]
    """Through the step with the peak: the size of each of `KINDS`."""
    traffic: list[list[Any]]
    """A row for each collective of the last step.

    It has the op, the group, the number of calls, their size, and the bytes that this rank sent
    inside its node and to other nodes.
    """
    flops: int
    """The FLOPs of the last step."""
    has_expandable_segments: bool = False
    needed: int = 0
    """The least that the allocator could do with, by releasing its cache."""
    retries: int = 0
    """How often it had to release its cache, within the capacity."""
    beside: dict[str, int] = field(default_factory=dict)
    """What the process takes of the device outside torch's allocator."""
    host: dict[str, int] = field(default_factory=dict)
    growth: Growth | None = None
    unpredicted: list[str] = field(default_factory=list)
    """Why some compiled code was not counted as Inductor's."""
    reads: list[str] = field(default_factory=list)
    """The lines that read a value which was not computed."""
    bounds: list[str] = field(default_factory=list)
    """The operators whose results got the largest shape that they can have, with their lines."""
    unanswered: list[str] = field(default_factory=list)
    """The calls that got no values, as their peer was not run."""
