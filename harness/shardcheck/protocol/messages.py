"""Everything that the controller, the fork server and its children say to each other.

The controller is the process that launches ranks, such as pytest's own.
"""

import inspect
from dataclasses import dataclass, field
from enum import Enum, EnumMeta
from typing import Any, ClassVar, Literal

KINDS: dict[str, type["Message"]] = {}


class Choice(str, Enum):
    """An enum that crosses a `Channel`, and reads as its value in a text."""

    def __str__(self) -> str:
        return self.value


class Message:
    """A dataclass that can cross a `Channel`. Its fields hold JSON values and other messages."""

    choices: ClassVar[dict[str, Any]]
    """The fields that hold a `Choice`, each with its class."""

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__], fields = cls, inspect.get_annotations(cls).items()
        cls.choices = {name: kind for name, kind in fields if isinstance(kind, EnumMeta)}


# From the controller to the fork server.


@dataclass
class Inheritance(Message):
    """What a child would have inherited, had the controller started it just now."""

    environment: dict[str, str]
    cwd: str
    path: list[str]
    streams: list[int | str] = field(default_factory=list)
    """The child's standard streams, if not the usual. Each is a path or a server's descriptor."""
    protection: str = ""
    """The settings of the one that it must enter first."""


@dataclass
class Start(Message):
    """Start a child that runs `module.main(endpoints, *arguments)`."""

    job: str
    index: int
    module: str
    arguments: list[Any]
    inheritance: Inheritance | None
    """This is None on the way to another machine, which fills in its own."""
    spawn: bool
    """Whether it gets a fresh interpreter."""
    streams: bool
    """Whether its output is passed on as it comes, as under `-s`."""


@dataclass
class ToChildren(Message):
    """A request that concerns some children of one job."""

    job: str
    indices: list[int]
    request: Message
    """The fork server acts on those from here to `KeepDescendants`, and passes on any other."""


@dataclass
class Poll(Message):
    """Send what the child has added to its journal."""


@dataclass
class DumpStacks(Message):
    """Have the child write the stack of each thread."""


@dataclass
class Kill(Message):
    """Kill the child and its descendants."""


@dataclass
class Signal(Message):
    """Send it to the child. Outside `ToChildren`, to every child."""

    number: int


@dataclass
class ListWrites(Message):
    """Answer with `Writes`."""


@dataclass
class KeepDescendants(Message):
    """Let the child's descendants live on after it, as they would under torchrun."""


# From the fork server to the controller.


@dataclass
class Writes(Message):
    """The size of each file that the child or a descendant has open for writing."""

    sizes: dict[str, int]


@dataclass
class Ready(Message):
    """The fork server has finished its imports."""


@dataclass
class ImportFailed(Message):
    """The fork server could not import torch."""

    traceback: str


@dataclass
class FromChild(Message):
    """A message from or about a child, with what it has written since the last one."""

    job: str
    index: int
    message: Message
    journal: str = ""
    output: dict[str, str] = field(default_factory=dict)
    """What the child has printed, by stream."""


@dataclass
class Alive(Message):
    """The answer to `Poll`."""


@dataclass
class Stacks(Message):
    """The answer to `DumpStacks`."""

    dump: str
    stopped: bool
    """Whether a signal had stopped the child."""


@dataclass
class Printed(Message):
    """Output of a child that streams."""

    stream: str
    text: str


@dataclass
class Exited(Message):
    """The child has ended, or its machine is lost."""

    how: str
    stack: str = ""
    code: int | None = None
    """Negative for a signal."""


# Between the controller and a probe.


@dataclass
class BackendInfo(Message):
    """What a probe found out, for the process that must not touch a device."""

    name: str
    device_type: str = ""
    collectives: str = ""
    problem: str = ""
    """Why it is unavailable; empty if it is available."""
    broken: bool = False
    """Whether the vendor's software is there but failed."""
    simulated: bool = False
    devices: int | None = None
    shares_devices: bool = False
    device_name: str = ""
    lacks: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    expectations: str | None = None
    sizes: list[int] | None = None
    device_memory: int | None = None
    shared: "BackendInfo | None" = None
    """What `auto` uses where there are more ranks than devices. A named backend has none."""

    def stored(self) -> dict[str, Any]:
        """Returns the fields that a results file holds."""
        unstored = ("problem", "broken", "expectations", "sizes", "device_memory", "shared")
        return {name: value for name, value in vars(self).items() if name not in unstored}


# From the controller to a rank.


@dataclass
class StoreAddress(Message):
    """The TCP store that torchrun serves."""

    host: str
    port: int
    prefix: str


@dataclass
class RankSpec(Message):
    """One rank's place in its pool."""

    backend: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    devices: list[int]
    init_group: bool = True
    store: StoreAddress | None = None
    """The store at which the ranks meet. By default it is a file in the pool's folder."""
    address: str = "127.0.0.1"
    """The address at which the other ranks can reach rank 0."""
    running: list[int] | None = None
    """The ranks that run, in a dry run."""


@dataclass
class SessionSpec(Message):
    """What a rank needs to run a pytest session like the controller's."""

    arguments: list[str]
    argv: list[str]
    folder: str
    basetemp: str | None
    xdist_worker: dict[str, Any]
    coverage: dict[str, Any] | None
    """The arguments of `coverage.Coverage`, under pytest-cov."""


@dataclass(frozen=True)
class Address(Message):
    """A test's file, relative to pytest's root, and its name in that file."""

    path: str
    name: str


@dataclass
class Collect(Message):
    """Import these test files."""

    paths: list[str]


@dataclass
class ListTests(Message):
    """Import this file, and report its adopted tests."""

    path: str


@dataclass
class SetUp(Message):
    """Begin a test."""

    test: Address
    next_test: Address | None
    serial: int
    """Counts the run's tests, so that each gets names of its own."""
    tolerance: float
    size: int
    """The size in its id. An adopted test's pool may have more ranks, or fewer."""


@dataclass
class RunTest(Message):
    """Call the test that was set up."""


@dataclass
class TearDown(Message):
    """End the test."""

    keep_fixtures: bool
    """Whether those that the next test shares stay."""
    has_failed: bool
    """Whether the test has failed, so that some ranks may be gone or still inside it."""


@dataclass
class Release(Message):
    """Tear down the fixtures that were kept, but for those that this test needs."""

    next_test: Address | None


@dataclass
class PostMortem(Message):
    """Open a debugger on the last exception."""


@dataclass
class DebuggerInput(Message):
    """A line that the user typed."""

    text: str


@dataclass
class Shutdown(Message):
    """End the session, and exit."""


# From a rank to the controller.


@dataclass
class DebuggerOutput(Message):
    """What a debugger shows."""

    text: str
    wants_input: bool


@dataclass
class RecordedWarning(Message):
    """A warning that pytest caught on a rank."""

    text: str
    classes: list[str]
    """The warning's class and its bases, nearest first, each as `module:name`."""
    filename: str
    lineno: int


@dataclass
class InlineSnapshot(Message):
    """What one `assert_expected_inline` saw."""

    path: str
    line: int
    actual: str
    expected: str


@dataclass
class MayExit(Message):
    """The test expects this rank's process to end."""

    codes: list[int] | None
    """Negative for a signal. None for any."""


@dataclass
class ListedMark(Message):
    """A mark of an adopted test. An argument that is no JSON value crosses as text."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


Adopts = Literal["harness", "plain", "torchrun"]
"""A test of a harness that we know, one that pytest alone runs, or one that each rank runs."""


@dataclass
class AdoptionSpec(Message):
    """What a rank needs to run adopted tests."""

    kind: Adopts
    device_count: int
    card: str


@dataclass
class ListedTest(Message):
    """An adopted test, as one backend has it."""

    kind: Adopts
    address: Address
    names: list[str]
    """The names of the test's classes and its own, as they are shown."""
    line: int
    size: int
    processes: int
    timeout: float | None
    """What its harness would give it."""
    marks: list[ListedMark]


Outcome = Literal[
    "passed",
    "failed",
    "skipped",
    "xfailed",
    "xpassed",
    "xpassed_strict",
    "uncollected",
    "unstarted",
]


@dataclass
class Report(Message):
    """How one phase went on one rank."""

    outcome: Outcome
    message: str = ""
    """The exception, or the reason for a skip or xfail."""
    where: str = ""
    traceback: str = ""
    pytest_report: dict[str, Any] | None = None
    """pytest's own report, as `pytest_report_to_serializable` gave it."""
    warnings: list[RecordedWarning] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)
    snapshots: list[InlineSnapshot] = field(default_factory=list)
    worst_error: float | None = None
    remarks: list[str] = field(default_factory=list)
    tolerance_used: float | None = None
    threads: int = 0
    """Other threads that may yet issue a collective."""
    stops_session: bool = False
    idle: bool = False
    """Whether the rank had no part in the phase, and so no opinion on skipping."""
    skips_all: bool = False
    """Whether its skip holds for every rank, because the backend lacks what it needed."""
    thread: str = ""
    """Which rank failed, where the test's ranks are threads of this one."""
    touched_device: bool | None = None
    """Known only of an adopted test on an accelerator."""
    listed: list[ListedTest] = field(default_factory=list)
    has_others: bool = False
    """Whether the listed file also has tests that use `world`."""


@dataclass
class Poisoned(Message):
    """The rank has met a device-side assert. It says so at once, as it may not live to report."""

    message: str
    where: str


# Between the processes that torchrun launched.


@dataclass
class Hello(Message):
    """A follower offers its fork server to the leader."""

    token: str
    machine: str
    rank: int
    local_rank: int
    local_size: int


@dataclass
class Finished(Message):
    """The leader's run is over."""

    status: int
    text: str = ""
