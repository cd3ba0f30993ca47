"""What the controller and a rank say about a run in which each operator is checked."""

from dataclasses import dataclass, field

from shardcheck.protocol.messages import Message


@dataclass
class Triage(Message):
    """Tells a rank to check operators and collectives against the host from now on."""

    only: list[str] = field(default_factory=list)
    """Names, as in `aten.mul`. If empty, all."""
    known: list[str] = field(default_factory=list)
    """The causes that need no reproduction."""
    repeats: bool = False
    """Whether to call each one many times, for a fault that seldom shows."""
    announces: bool = False
    """Whether to name each one before it runs, as the rank may not come back from it."""


@dataclass
class Finding(Message):
    """An operator that is wrong. A rank's later one takes the place of its earlier one."""

    operator: str = ""
    """Empty if the rank takes its last one back."""
    fault: str = "is wrong"
    """Or `raises`, or `never returns`."""
    dtype: str = ""
    where: str = ""
    arguments: str = ""
    error: str = ""
    is_intermittent: bool = False
    shrunk: str = ""
    """The smallest arguments that still fail."""
    reproduction: str = ""
    """The source of a program."""

    @property
    def cause(self) -> str:
        return f"`{self.operator}` {self.fault}{f' in {self.dtype}' if self.dtype else ''}"


@dataclass
class Checked(Message):
    """What a rank has checked so far."""

    operators: int = 0
    collectives: int = 0
    unchecked: dict[str, str] = field(default_factory=dict)
    """The reason why each of these operators was not checked."""
    unrepeated: list[str] = field(default_factory=list)
    """The operators that were wrong once, and never again on the same inputs."""
