"""The oracle's record of a step, with what only a comparison of scripts needs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardcheck.compare.parameter_matching import Match
from shardcheck.compare.trials import Replayed
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.record import Activation, Record


class BySample(NamedTuple):
    """A row for each sample of a module's output."""

    values: torch.Tensor
    """The first elements of each sample's output, which tell it from the other samples."""
    gradient: torch.Tensor
    """A few sums, to which padding adds nothing."""


@dataclass
class CompareRecord(Record):
    """The fields from `replayed` on are filled only by a reference."""

    faults: list[Difference] = field(default_factory=list)
    """The faults that the rank found with no reference."""
    seed: int = 0
    has_wrapper: bool = False
    """Whether DDP or FSDP averages its gradients."""
    has_autocast: bool = False
    """Whether a module with float32 parameters ran under autocast."""
    replayed: Replayed | None = None
    matches: dict[int, dict[str, Match]] = field(default_factory=dict)
    ranks_mask_seeds: dict[int, dict[str, list[str]]] = field(default_factory=dict)
    output_gradients: dict[Activation, BySample] = field(default_factory=dict)
