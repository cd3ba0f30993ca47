"""What a rank keeps of one step, for the run before a save and the run after it alike."""

from dataclasses import dataclass, field
from typing import Any

import torch

from shardcheck.oracle.shards import LocalShard

Tensors = dict[str, tuple[torch.Size, LocalShard]]
"""This rank's part of each, with the shape of the whole."""


@dataclass
class StepRecord:
    """`state` and `values` are filled for the first step only."""

    state: Tensors = field(default_factory=dict)
    """By description: the parameters, and the optimizer's state that is laid out like them."""
    values: dict[str, Any] = field(default_factory=dict)
    """By description: buffers, counts and the rest of the optimizer's state."""
    stateless: set[str] = field(default_factory=set)
    """The parameters that its optimizer steps, and has no state for."""
    others: dict[str, Tensors] = field(default_factory=dict)
    """The modules and copies of the weights that no optimizer steps."""
    updated_others: set[str] = field(default_factory=set)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    loss_scale: dict[str, float] = field(default_factory=dict)
    generators: dict[str, Any] = field(default_factory=dict)
    """Their states as the step began."""
    drawn: set[str] = field(default_factory=set)
    """Those that have moved since the last step."""
    draws_before: bool = False
    draws_inside: bool = False
    """Whether one moved before the forward, and between its start and the optimizer's."""
    last_draws: str = ""
    """A digest of their states at the optimizer's step."""
    dtype: str = "float32"
    gradients: Tensors = field(default_factory=dict)
    updated: Tensors = field(default_factory=dict)
