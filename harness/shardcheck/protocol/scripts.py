"""What the controller and the ranks that run a training script say to each other."""

from dataclasses import dataclass, field
from typing import Any

from shardcheck.protocol.messages import Message
from shardcheck.protocol.triage import Triage

CHECKS = ("replicas", "finite", "optimizer", "batches")
"""Those that need no reference."""
LONGEST_INTERVAL = 8
"""`watch` checks every parameter at least once in so many steps."""
PRESUMED = "presumed"
"""Stands for the group of a plain tensor, whose replicas only its values can show."""
TAKES_TURNS = "the reference takes as many microbatches as all ranks together"
RANK_MODULE, WATCH_MODULE = "shardcheck.scripts.main", "shardcheck.watch.rank"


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
    steps: int | None = None
    """It is stopped after this many."""
    compiles: bool = True
    observes: dict[str, Any] | None = None
    """The arguments of the `observer`'s listener."""
    observer: str = "shardcheck.compare.rank"
    triage: Triage | None = None
    allows_writes: bool = False
    """Whether an observed script may reach servers, and change what cannot be protected."""
    is_dry: bool = False
    """Whether large tensors have no values, so that no check may read them."""
    memory: int | None = None
    """What the script is told that a device has, in a dry run."""
    lacks: dict[str, str] = field(default_factory=dict)
    """As the probe found. Asking the device would start it before the script can set it up."""
    spawned: str = ""
    """The file with what to run in the script's place, for a rank that the script has asked for."""
    keeps_to_one_rank: bool = False
    """Whether to turn a number of ranks that the script names itself into 1."""


@dataclass
class Halt(Message):
    """Go no further than the next optimizer step, as the run is about to be ended."""


@dataclass
class AtLimit(Message):
    """The rank has taken its steps and reached the next forward. It waits for `GoOn` or `Halt`."""


@dataclass
class GoOn(Message):
    """Another rank needs this one's next collective in order to reach its own limit."""


@dataclass
class Spawn(Message):
    """The script starts ranks of its own, as with `torch.multiprocessing.spawn`."""

    size: int
    call: str


@dataclass
class Spawned(Message):
    """The ranks that the script started have all ended well."""


@dataclass
class Resize(Message):
    """The script names its own number of ranks, as a Lightning trainer does."""

    size: int


@dataclass
class Epoch(Message):
    """What one rank read in a loader's first whole pass."""

    where: str
    length: int
    """The dataset's."""
    batch_size: int
    is_shared_out: bool
    """Whether its sampler means the ranks to read every sample between them."""
    indices: list[int]
    digests: list[float]


@dataclass
class ParameterSummary(Message):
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
    parameters: dict[str, ParameterSummary]
    fault: Any = None
    """A `Difference` that this rank found by itself."""
    batch: str = ""
    """A digest. Empty if no data entered a model."""
    batch_elements: int = 0
    data_parallel: list[int] = field(default_factory=list)
    """The ranks with which DDP or FSDP averages."""
    forward_ops: list[str] = field(default_factory=list)
    """The collectives of the forward, other than FSDP2's."""
    communicated: bool = False
    """Whether the optimizer did."""
    modes: dict[str, bool] = field(default_factory=dict)
    """`training`, of the modules that read it."""
    facts: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = True
    """Otherwise it has only one of the parameters, to save time."""


@dataclass
class Noted(Message):
    """Something to tell the user, under the heading `not checked`, `changed` or `warning`."""

    heading: str
    text: str
