"""What the processes that an adopted test starts tell the controller.

They all append to one file, each line after its writer's process id: the journal's events, these
messages, and a `Report` or `Exited` as their work ends.
"""

from dataclasses import dataclass, field

from shardcheck.protocol.messages import Message
from shardcheck.protocol.triage import Triage

SETTINGS = "SHARDCHECK_CHILD"
"""The variable in which a child gets its `ChildSettings`."""
LOG = "children.log"


def stacks_file(pid: int) -> str:
    return f"children.{pid}.stacks"


@dataclass
class ChildSettings(Message):
    """How a rank's descendants set themselves up."""

    folder: str
    backend: str
    device_count: int
    card: str
    visible_devices: str | None
    """The rank's own CUDA_VISIBLE_DEVICES. Another value is the test's choice."""
    ports: dict[str, int] = field(default_factory=dict)
    """A free port for each that another process had taken."""
    triage: Triage | None = None


@dataclass
class Started(Message):
    """A process has begun."""

    rank: int | None
    """The one that its launcher gave it."""
    is_multiprocessing: bool


@dataclass
class Joined(Message):
    """A child process is making a default process group, to which its later events belong."""

    store: str
    rank: int
    size: int


@dataclass
class TaskStarted(Message):
    """A pool's worker has got another task."""


@dataclass
class Blocked(Message):
    """A child process cannot go on until another process acts."""

    on: str
    """Empty once it goes on."""


@dataclass
class DeviceUsed(Message):
    """A child process has made a tensor on the device, or moved one there."""


@dataclass
class DeviceFault(Message):
    """Such as a race. It fails the test, whatever the process does next."""

    text: str


@dataclass
class ExitCodeRead(Message):
    """Someone has seen that this process failed."""

    pid: int
