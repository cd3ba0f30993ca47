"""What one way of parallelising adds to the oracle: its units, invariants and facts.

The oracle judges a model that no module here recognises, too. It only says less about why.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardcheck.oracle.casts import Cast
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact
from shardcheck.oracle.names import Names
from shardcheck.oracle.topology import Topology
from shardcheck.world import Trace, World

Facts = Iterator[tuple[Fact, Any]]


@dataclass
class ShardedModel:
    """The model as `shard` left it on this rank."""

    world: World
    topology: Topology
    names: Names
    roots: list[nn.Module]
    """The outermost modules that this rank runs."""
    returned: Any

    def modules(self) -> dict[nn.Module, str]:
        return self.names.modules(self.roots)

    def parameters(self) -> dict[nn.Parameter, str]:
        return self.names.parameters(self.roots)


class Parallelism:
    """The checks that one kind of parallelism adds to a comparison.

    A subclass finds what is wrong and states facts, and the oracle's rules say why.
    """

    has_own_state_dict = False
    """Whether its wrappers change the keys or the values."""

    def __init__(self, subject: ShardedModel) -> None:
        self.subject = subject
        self.changes: list[str] = []
        """What it has changed in the program."""

    def __bool__(self) -> bool:
        """Whether the model uses it."""
        raise NotImplementedError

    def units(self) -> dict[str, nn.Module]:
        """Modules whose inputs and outputs are whole, if nothing else splits them."""
        return {}

    def casts(self) -> list[Cast]:
        return []

    def reduces_in(self, trace: Trace) -> list[torch.dtype]:
        """The dtypes that only the step itself shows."""
        return []

    def buffers_come_from(self) -> int | None:
        """The rank whose buffers replace this one's before each forward."""
        return None

    def add_methods(self, model: nn.Module) -> None:
        """Give a host copy whatever the user's functions may call on the parallel model."""

    def studying(self, model: nn.Module, facts: dict[Fact, Any]) -> AbstractContextManager[None]:
        """Watch a pass of a host copy, and add to `facts` what could go wrong in parallel."""
        return nullcontext()

    def faults_at_start(self) -> Iterator[Difference]:
        yield from ()

    def foreseen_faults(self, ranks: list[dict[str, Any]]) -> Iterator[Difference]:
        """Yields the faults that would make the ranks hang, before they do.

        `ranks` holds the `calls` and `gradients` of each rank's reference.
        """
        yield from ()

    def watching(self, is_at_risk: bool) -> AbstractContextManager[None]:
        """Surrounds the parallel model's forward and backward."""
        return nullcontext()

    def facts_of_error(self, error: BaseException) -> Facts:
        yield from ()

    def faults_of_pass(self, trace: Trace) -> Iterator[Difference]:
        """Yields the faults of a pass that outrank a wrong value.

        It is asked before the ranks next meet.
        """
        yield from ()

    def broken_invariants(self) -> Iterator[Difference]:
        """Yields what does not hold after backward, or after the optimizer's step."""
        yield from ()

    def facts(self, step: int) -> Facts:
        """Asked only once the step has failed."""
        yield from ()


def add_attributes(module: nn.Module, /, **attributes: Any) -> None:
    """Past `nn.Module.__setattr__`, and never in the place of the module's own."""
    vars(module).update({k: value for k, value in attributes.items() if not hasattr(module, k)})
