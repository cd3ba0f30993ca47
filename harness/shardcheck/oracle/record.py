"""What one rank did in one step. Every driver fills the same record, for both sides."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind

Parts = dict[str, list[shards.LocalShard]]
"""The parts of each parameter that a rank holds, by its unsharded name. There may be none."""
Moment = Literal["start", "gradients", "updated"]


def title(module_name: str) -> str:
    return module_name or "the root"


class Activation(NamedTuple):
    """A tensor that a module took or returned, and where it was seen."""

    module: str
    side: str
    place: int
    call: int

    def __str__(self) -> str:
        call = f" in its call {self.call}" if self.call > 1 else ""
        return f"{self.side} {self.place} of {title(self.module)}{call}"


class Mask(NamedTuple):
    """One call of dropout."""

    module: str
    input: torch.Tensor
    kept: torch.Tensor


@dataclass
class Record:
    """What is empty was not recorded, and is not compared."""

    shapes: dict[str, torch.Size] = field(default_factory=dict)
    start: Parts = field(default_factory=dict)
    inputs: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)
    """The modules, in the order that they ran."""
    types: dict[str, str] = field(default_factory=dict)
    modes: dict[str, bool] = field(default_factory=dict)
    """`training`, of the modules that read it."""
    rates: dict[str, set[float]] = field(default_factory=dict)
    """The rates of each module's dropout."""
    activations: dict[Activation, torch.Tensor] = field(default_factory=dict)
    masks: list[Mask] = field(default_factory=list)
    mask_seeds: dict[str, list[str]] = field(default_factory=dict)
    lost_mask: tuple[str, int] | None = None
    """The first dropout that has none in the reference: its line, and the activations before it."""
    draws: dict[str, int] = field(default_factory=dict)
    """How many other random numbers each line has drawn."""
    caveats: list[Difference] = field(default_factory=list)
    """Reasons why the two sides may differ with no fault."""
    computed: dict[tuple[str, torch.Size], list[torch.Tensor]] = field(default_factory=dict)
    recomputed: list[tuple[tuple[str, torch.Size], torch.Tensor]] = field(default_factory=list)
    """These two hold what forward computed, by title and shape: at first, and again in backward."""
    losses: list[torch.Tensor] = field(default_factory=list)
    loss_terms: int = 0
    """The ranks' losses may count the batch's this often, or by any divisor. With 0, just once."""
    taken_as_whole: dict[str, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The gradients that a DTensor took to be replicated, each with its line."""
    gradients: Parts = field(default_factory=dict)
    """A parameter that has none has parts whose values are None."""
    moment: str = ""
    """When they were taken, if not as the step found them."""
    norms: dict[str, list[float]] = field(default_factory=dict)
    """For each clipping, the norm and its limit."""
    start_buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    updated: Parts = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: dict[Kind, str] = field(default_factory=dict)
    """The user's line that made the gradients, their clipping norm and the update."""
    facts: dict[Fact, Any] = field(default_factory=dict)
    dtype: str = "float32"
    """The coarsest that it computes in."""
    reduces_in: str = "float64"


def whole_parts(tensors: dict[str, torch.Tensor]) -> Parts:
    """Describes whole host tensors as parts, with no copy."""
    return {name: [{"bounds": shards.bounds(t), "values": t}] for name, t in tensors.items()}


@dataclass
class Reference:
    """The records of all of its ranks. The first is the counterpart of the rank that is judged."""

    ranks: list[Record]
    scales: dict[str, float] = field(default_factory=dict)
    """The size of a gradient's terms, where it is known and may exceed their sum's."""
    native: dict[str, torch.Tensor] = field(default_factory=dict)
    """The reference's gradients in the judged run's dtypes, if its own dtypes are finer."""
    slack: float = 0.0

    def __post_init__(self) -> None:
        self.own = self.ranks[0]
        self.shapes = {name: s for rank in self.ranks[::-1] for name, s in rank.shapes.items()}

    def merged(self, what: str) -> dict[Any, Any]:
        """A field of the records. Where they differ, the first counts."""
        found: dict[Any, Any] = {}
        for rank in self.ranks:
            found |= {key: value for key, value in getattr(rank, what).items() if key not in found}
        return found

    def parts(self, moment: Moment, name: str) -> Iterator[shards.LocalShard]:
        for rank in self.ranks:
            if rank.shapes.get(name) == self.shapes.get(name):
                own = getattr(rank, moment).get(name, ())
                yield from (part for part in own if part["values"] is not None)

    def whole(self, moment: Moment, name: str) -> torch.Tensor | None:
        parts = list(self.parts(moment, name))
        if parts and parts[0]["values"].shape == self.shapes[name]:
            return parts[0]["values"]
        return shards.assemble(parts, self.shapes[name]) if parts else None


def partly_held(parameters: Iterable[str], held: Container[str]) -> set[str]:
    """The modules of which a rank has only a part, as a stage has of the root."""
    absent = [name.split(".") for name in parameters if name not in held]
    return {".".join(parts[:length]) for parts in absent for length in range(len(parts))}


def settings_of(optimizer: Any) -> dict[torch.Tensor, dict[str, Any]]:
    """Returns, for each parameter of an optimizer, its class and the group's numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(plain, value))
        return float(value) if isinstance(value, torch.Tensor | int | float) else None

    found: dict[torch.Tensor, dict[str, Any]] = {}
    ignored = (
        "params",
        "param_names",
        "initial_lr",
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "world_size",  # An optimizer that communicates may keep its place among the ranks here.
        "rank",
        "local_rank",
    )
    for group in getattr(optimizer, "param_groups", ()):
        numbers = {key: plain(value) for key, value in group.items() if key not in ignored}
        found |= dict.fromkeys(group["params"], numbers | {"optimizer": type(optimizer).__name__})
    return found
