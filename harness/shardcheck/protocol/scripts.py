"""What the controller and the ranks that run a training script say to each other."""

from dataclasses import dataclass, field
from typing import Any

from shardcheck.protocol.capabilities import backend_for
from shardcheck.protocol.messages import BackendInfo, Choice, Message
from shardcheck.protocol.triage import Triage
from shardcheck.protocol.whole_job import WholeJob
from shardcheck.protocol.wording import count

CHECKS = ("replicas", "finite", "optimizer", "batches")
"""The checks of each step that need no reference."""
LONGEST_INTERVAL = 8
"""`watch` checks every parameter at least once in so many steps."""
PRESUMED = "presumed"
"""Stands for the peers of a plain tensor, whose replicas only its values can show."""


class Heading(Choice):
    """The headings of the lines that follow a verdict, in their order."""

    REACHED = "reached"
    RANKS_RUN = "ranks run"
    PEAK_MEMORY = "peak memory"
    DEVICE_MEMORY = "device memory"
    HOST_MEMORY = "host memory"
    TRAFFIC = "traffic"
    NOT_COUNTED = "not counted"
    COMPARED = "compared"
    NOTE = "note"
    NOT_COMPARED = "not compared"
    NOT_CHECKED = "not checked"
    CHANGED = "changed"
    WARNING = "warning"


@dataclass
class RunConfig:
    """The backend, size and arguments of one run."""

    backend: BackendInfo
    size: int
    arguments: list[str]

    def __str__(self) -> str:
        return f"{count(self.size, 'rank')} of {backend_for(self.backend, self.size).name}"


@dataclass
class RunScript(Message):
    """Run it as `__main__`, and check each optimizer step."""

    target: str
    is_module: bool
    arguments: list[str]
    entry: str
    """The command's module in which each rank starts."""
    ignored: list[str] = field(default_factory=list)
    """Some of `CHECKS`."""
    seed: int | None = None
    devices: int = 0
    """How many the script is told of, if more than it has ranks."""
    steps: int | None = None
    """The script is stopped after this many steps."""
    whole_job: WholeJob | None = None
    """If set, the script runs to its exit, and `steps` is the number of its first steps."""
    compiles: bool = True
    autocasts: bool = True
    observes: Message | None = None
    """What the command's own listener is to do."""
    ends_at_a_fault: bool = True
    """Whether a step's fault ends the run at once."""
    triage: Triage | None = None
    allows_writes: bool = False
    """Whether an observed script may reach servers, and change what cannot be protected."""
    lacks: dict[str, str] = field(default_factory=dict)
    """The capabilities that the probe found lacking.

    A rank cannot ask the device, since that would start it before the script has set it up.
    """
    spawned: str = ""
    """The file with what to run in the script's place, for a rank that the script has asked for."""
    casts_as_cuda: bool = False
    """Whether the host's autocast is to have CUDA's lists, even if the script never names CUDA."""
    keeps_to_one_rank: bool = False
    """Whether to turn a number of ranks that the script names itself into 1."""


@dataclass
class Halt(Message):
    """Go no further than the next optimizer step, as the run is about to be ended."""


@dataclass
class Paused(Message):
    """The rank waits for `Proceed` or `Halt`."""

    before: Message | None = None
    """The step that it is about to take. None if it has taken all, and reached the next forward."""


@dataclass
class Proceed(Message):
    """Ends a pause."""

    order: Message | None = None


@dataclass
class KeptToHost(Message):
    """The rank has ended, and never used its backend's device."""


@dataclass
class MeansToTrain(Message):
    """The rank has ended with an optimizer or a gradient, and no step was seen."""


@dataclass
class MayBeOurs(Message):
    """The error that the rank is about to report may come from what stands in for CUDA."""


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

    peers: str
    """The ranks over which a wrapper or a mesh lays it out, `PRESUMED`, or empty for none."""
    part: str
    """Peers that give the same one are replicas."""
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
    facts: dict[Any, Any] = field(default_factory=dict)
    """What is known about the program, by `Fact`."""
    draws: dict[str, str] = field(default_factory=dict)
    """For each line that drew a random number for every sample, a digest of those numbers."""
    untrained: dict[str, ParameterSummary] = field(default_factory=dict)
    """Some elements of the parameters that took part and get no gradient, as a teacher's."""
    microbatches: tuple[int, int] = (0, 0)
    """Since the last step: the batches that loaders gave, and the forwards that trained."""
    plateau_metric: float | None = None
    """What a `ReduceLROnPlateau` has been given since the last step."""
    is_whole: bool = True
    """Whether all parameters were checked. To save time, a step may check only one."""


@dataclass
class Evaluated(Message):
    """A model that trains has begun an evaluation, with these parameters."""

    place: int
    """Stands for the lines that evaluate."""
    step: int
    where: str
    parameters: dict[str, ParameterSummary]


@dataclass
class Noted(Message):
    """Something to tell the user, under a heading."""

    heading: Heading
    text: str
