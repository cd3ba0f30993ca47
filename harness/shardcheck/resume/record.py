"""The oracle's record of a step, with the state that the step began from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardcheck.oracle.record import Record
from shardcheck.oracle.shards import LocalShard
from shardcheck.oracle.snapshot import StateKey

Tensors = dict[StateKey, tuple[torch.Size, LocalShard]]
"""This rank's part of each, with the shape of the whole."""


class Holder(NamedTuple):
    """A module that no optimizer steps, or with no `module`, a list or dict of weights."""

    module: str
    number: int

    def __str__(self) -> str:
        return f"the module {self.module}" if self.module else "a copy of the weights"


class Schedule(NamedTuple):
    """The learning rates that one scheduler would set next."""

    scheduler: str
    rates: list[list[float]]
    has_set_the_rate: bool


@dataclass
class StepRecord(Record):
    """An optimizer's state is kept only at its first step after a save."""

    state: Tensors = field(default_factory=dict)
    """The optimizers' state that is laid out as a parameter is."""
    values: dict[StateKey, Any] = field(default_factory=dict)
    """Buffers, counts, the loss scale and the rest of the optimizers' state."""
    caches: set[str] = field(default_factory=set)
    """The buffers that no state dict holds."""
    stateless: set[str] = field(default_factory=set)
    """The parameters that an optimizer steps, and has no state for."""
    schedules: list[Schedule] = field(default_factory=list)
    copies: dict[Holder, Tensors] = field(default_factory=dict)
    changed_copies: set[Holder] = field(default_factory=set)
    generators: dict[str, Any] = field(default_factory=dict)
    """The generators' states as the step began."""
    at_the_save: dict[str, set[int]] = field(default_factory=dict)
    """Digests of those that a save since the last step may hold."""
    drawn_before: set[str] = field(default_factory=set)
    drawn_inside: set[str] = field(default_factory=set)
    """The generators that moved before the forward, and those that moved from there to the step."""
    last_draws: list[int] = field(default_factory=list)
    """Digests of their states at the optimizer's step."""
