"""What ranks find in a step, as plain data that travels to wherever the verdict is made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.protocol.messages import Message


@dataclass
class Measure(Message):
    """How far one rank's part of a tensor is from the reference's."""

    kind: Kind
    name: str
    error: float = 0.0
    allowed: float = 0.0
    scale: float = 0.0
    """The size of the reference's, of which rounding and noise are shares."""
    dtype: str = "float32"
    title: str = ""
    rank: int = 0
    order: int = 0
    """The position at which the reference's forward first computes or uses this tensor."""
    part: str = ""
    """The same on ranks that hold the same elements."""
    module: str = ""
    problem: str = "is wrong"
    """What is wrong, with the worst element. With no error, it is not filled in."""
    ratio: float | None = None
    """The factor, if this tensor is a multiple of the reference's."""
    sample: list[list[Any]] = field(default_factory=list)
    """The reference's largest elements in this part: the index, this rank's value and its own."""
    is_scalar: bool = False
    """Whether the whole tensor has one element."""
    is_reordered: bool = False
    """Whether it has the right values in another order."""
    shapes: list[list[int]] = field(default_factory=list)
    """For an activation: the shape of this rank's part, and that of the whole."""
    is_output: bool = False
    call: int = 0
    """For an activation: whether it is the module's output, and in which of its calls it was."""
    key: str = ""
    """For a setting: its key in the optimizer's group. `name` is then the parameter's."""

    @property
    def is_gross(self) -> bool:
        """Whether it is so far off that no measure of rounding could explain it."""
        return self.error > 1000 * self.allowed

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.allowed

    def __str__(self) -> str:
        lines = [f"{self.title or self.name} {self.problem}"]
        if self.sample:
            lines.append(f"  off by {self.error:.2e}; {self.dtype} allows {self.allowed:.2e}")
        if self.ratio is not None and self.kind == Kind.UPDATE:
            lines.append(f"  it moved {self.ratio:.4g} times as far as it should")
        elif self.ratio is not None and self.sample:
            subject = "every element" if len(self.sample) > 1 else "it"
            lines.append(f"  {subject} is {self.ratio:.5g} times the reference's")
        return "\n".join(lines)


@dataclass
class Difference(Message):
    """Something that is wrong, with its evidence. The rules add why."""

    kind: Kind
    text: str
    rank: int | None = None
    measure: Measure | None = None
    is_fault: bool = True
    """If false, the difference means that the step cannot be judged."""


@dataclass
class InputSamples(Message):
    """The samples that entered the model on one rank."""

    digest: str
    samples: int
    elements: int
    reference_samples: int
    reference_elements: int
    found: list[int] | None = None
    """The reference's samples that this rank read. None if the shapes differ, as with padding."""
    has_others: bool = False


@dataclass
class Findings(Message):
    """All that one rank found in one step."""

    rank: int = 0
    step: int = 1
    measures: list[Measure] = field(default_factory=list)
    faults: list[Difference] = field(default_factory=list)
    """The faults that this rank found with no reference."""
    caveats: list[Difference] = field(default_factory=list)
    """Reasons why its values may differ from the reference's, with no fault."""
    facts: dict[Fact, Any] = field(default_factory=dict)
    """About the program. They choose between causes, and never change a verdict."""
    dtype: str = "float32"
    """The coarsest in play."""
    whole: list[str] = field(default_factory=list)
    """The modules whose inputs and outputs nothing splits, so that they must be the reference's."""
    reading: InputSamples | None = None
    batch: str = ""
    """The same on ranks that share a batch."""
    mask_seeds: dict[str, list[str]] = field(default_factory=dict)
    """For each part of a dropout's input: the line, and the seed that its own mask would have."""
    backwards: int = 0
    """How many losses backward started from."""
    loss: list[float] = field(default_factory=list)
    """This rank's loss and the reference's."""
    loss_factors: list[float] = field(default_factory=list)
    """The ranks' losses add up to the reference's times one of these. With none, each equals it."""
    may_weigh_gradients: bool = False
    """Whether no wrapper averages them, so that the program may do that with any weights."""
    products: list[float] = field(default_factory=lambda: [0.0] * 6)
    """The six dot products among three gradients, each over all parameters.

    They are the exact reference's, the reference's in the run's own dtypes, and this rank's.
    """
    slack: float = 0.0
    """The share by which rounding may scale all gradients at once."""
    has_gradients: bool = False
    has_trained: bool = False
    """Whether the reference has a gradient that is not zero, and whether it moved a parameter."""


@dataclass
class Evidence:
    """All ranks' findings of one step."""

    ranks: list[Findings] = field(default_factory=list)
    try_microbatches: Callable[[Measure], list[list[float]]] = lambda measure: []
    """An experiment: the gradient's sample, as each microbatch alone gives it in the reference."""

    _tried: list[list[float]] | None = None

    def microbatches(self, measure: Measure) -> list[list[float]]:
        if self._tried is None:
            self._tried = self.try_microbatches(measure)
        return self._tried

    def measures(self, kind: Kind) -> Iterator[Measure]:
        return (each for rank in self.ranks for each in rank.measures if each.kind == kind)

    def wrong(self, kind: Kind) -> list[Measure]:
        """Returns the wrong measures of a kind in forward's order, each from its first rank."""
        first: dict[str, Measure] = {}
        for measure in self.measures(kind):
            if measure.is_wrong:
                first.setdefault(measure.title or measure.name, measure)
        return sorted(first.values(), key=lambda measure: measure.order)

    def fact(self, name: Fact) -> Any:
        """Returns a fact, from the first rank that has it."""
        return next((rank.facts[name] for rank in self.ranks if rank.facts.get(name)), None)


def numbers_in(setting: Any) -> tuple[float, ...]:
    """Returns the numbers in one of an optimizer's settings. Most have one, and `betas` has two."""
    values = setting if isinstance(setting, list) else [setting]
    return tuple(each for each in values if isinstance(each, float))
