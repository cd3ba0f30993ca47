"""A model's units, as a `Parallelism`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.backend.interface import Backend
from shardcheck.compat import fsdp
from shardcheck.oracle.casts import Cast, name_of
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact
from shardcheck.oracle.tensors import parameters_of
from shardcheck.parallelisms.fsdp2 import faults
from shardcheck.parallelisms.fsdp2.dataflow import Dataflow, lost_by_sharding
from shardcheck.parallelisms.fsdp2.host import add_fsdp_methods
from shardcheck.parallelisms.parallelism import Facts, Parallelism, ShardedModel


class Fsdp2(Parallelism):
    """Checks FSDP2, in which each unit gathers its parameters for its forward and its backward."""

    def __init__(self, subject: ShardedModel) -> None:
        super().__init__(subject)
        self._units = fsdp.units(subject.roots[0], subject.modules())
        self._held = self._parameters()
        self.changes += sum_where_needed(self._units, subject.world.backend)

    def __bool__(self) -> bool:
        return any(unit.parameters for unit in self._units)

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for parameter, name in self.subject.parameters().items()}

    def units(self) -> dict[str, nn.Module]:
        modules = {name: module for unit in self._units for name, module in unit.modules.items()}
        return {name: module for name, module in modules.items() if self.subject.names.has(name)}

    def casts(self) -> list[Cast]:
        has = self.subject.names.has
        return [
            Cast(
                list(filter(has, unit.modules)),
                list(filter(has, unit.parameters)),
                name_of(unit.policy.param_dtype),
                unit.policy.cast_forward_inputs,
                name_of(unit.policy.output_dtype),
                name_of(unit.policy.reduce_dtype),
            )
            for unit in self._units
        ]

    def add_methods(self, model: nn.Module) -> None:
        for name in self.units():
            add_fsdp_methods(model.get_submodule(name))

    @contextmanager
    def studying(self, model: nn.Module, facts: dict[Fact, Any]) -> Iterator[None]:
        dataflow = Dataflow(model, {(*c.modules,): c.parameters for c in self.casts() if c.modules})
        before = {name: p.detach().clone() for name, p in parameters_of(model).items()}
        with dataflow.watching():
            yield
        for name, value in (*dataflow.hazards.values(), *lost_by_sharding(model, before)):
            facts.setdefault(name, value)

    def faults_at_start(self) -> Iterator[Difference]:
        yield from faults.left_gathered(self._held, self._units)
        if len(self.subject.roots) == 1:  # Two stages of a pipeline each have their own copy.
            yield from faults.tied_across_units(self.subject.parameters(), self.subject.names)

    def foreseen_faults(self, ranks: list[dict[str, Any]]) -> Iterator[Difference]:
        everywhere = [u for u in self._units if all({*u.modules} <= {*r["units"]} for r in ranks)]
        yield from faults.uneven_use(everywhere, ranks)

    def watching(self, is_at_risk: bool) -> AbstractContextManager[None]:
        return faults.freed_storage_named(self._units) if is_at_risk else nullcontext()

    def facts_of_error(self, error: BaseException) -> Facts:
        yield Fact.FREED_PARAMETER, faults.freed_by_shape(error, self._held, self._units)

    def broken_invariants(self) -> Iterator[Difference]:
        yield from faults.still_gathered(self._parameters(), self._held, self._units)

    def facts(self, step: int) -> Facts:
        kept = [unit for unit in self._units if unit.setting("reshard_after_backward") is False]
        yield Fact.KEPT_GATHERED, step > 1 and kept and kept[0].name
        held = self._held.items()
        yield Fact.IN_NO_UNIT, {name: name for name, each in held if not isinstance(each, DTensor)}
        factors = {
            name: {"unit": unit.name, "factor": factor}
            for unit in self._units
            if (factor := unit.setting("gradient_divide_factor"))
            for name in unit.parameters
        }
        yield Fact.DIVIDE_FACTOR, factors


def sum_where_needed(units: list[fsdp.Unit], backend: Backend) -> Iterator[str]:
    """Makes units sum where the library lacks their reduce op, and yields that change."""
    for unit in units:
        op = "reduce_premul_sum" if unit.setting("gradient_divide_factor") else "reduce_avg"
        is_left = unit.setting("force_sum_reduction_for_comms") or backend.has(op)
        if not is_left and fsdp.shards_of(unit) > 1:  # With one, torch would then divide twice.
            next(iter(unit.modules.values())).set_force_sum_reduction_for_comms(True)
            yield f"FSDP2 was made to sum and then divide, as {backend.name} has no {op}"
