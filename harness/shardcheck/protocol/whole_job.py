"""What the controller and the ranks say to each other about following a job to its end."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from shardcheck.protocol.messages import Choice, Message

ALL_STEPS = (0, sys.maxsize)


class Event(Choice):
    """Something that a script does now and then."""

    EVALUATION = "evaluation"
    SAVE = "save"
    LOAD = "load"
    EPOCH_END = "epoch end"
    LAST_BATCH = "last batch"


@dataclass
class WholeJob(Message):
    """Go on past the first steps, and skip those that only repeat."""

    budget: float
    """The seconds for which the job may go on after its first steps."""
    first_steps: int = 3
    ballots: str = ""
    """The file through which the ranks of this run vote."""
    runs: tuple[int, int] = (0, 0)
    """The first and the last of some steps that are not to be skipped."""
    plan: list[int] | None = None
    """For a reference: the steps to check, whatever happens."""
    checks_saves: bool = False
    """Whether the steps after every save run in full."""


@dataclass
class Reached(Message):
    """How far a rank has come."""

    step: int = 0
    in_full: int = 0
    first_skipped: int = 0
    odd_step: int = 0
    """The first skipped step that turned out to end otherwise than those that ran in full."""
    events: dict[str, int] = field(default_factory=dict)
    """How often each `Event` has happened."""
    rates: list[Any] = field(default_factory=list)
    """Each step at which the first optimizer's learning rate changed, with its new value."""
    samples: list[int] = field(default_factory=list)
    """For each step, a checksum of the indices that the first rank's loaders gave, or 0."""
    unchecked: list[str] = field(default_factory=list)
    """The optimizers that never stepped in a step that ran in full."""
    has_scheduler: bool = False
    is_past_first: bool = False
    has_stopped: bool = False
    """Whether we ended it, and it did not reach its exit."""
    is_over_budget: bool = False

    def in_brief(self) -> "Reached":
        return replace(self, rates=[], samples=[])

    def rate_at_each_step(self) -> list[float]:
        ends = [*(step for step, _ in self.rates[1:]), self.step + 1]
        spans = zip(self.rates, ends, strict=False)
        return [rate for (first, rate), end in spans for _ in range(first, end)]
