"""A model's units, as a `Parallelism`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import fsdp
from shardcheck.oracle.casts import Cast, name_of
from shardcheck.oracle.compare import parameters_of
from shardcheck.parallelisms.fsdp2 import pitfalls
from shardcheck.parallelisms.fsdp2.dataflow import Dataflow, lost_by_sharding
from shardcheck.parallelisms.fsdp2.host import add_fsdp_methods
from shardcheck.parallelisms.parallelism import Parallelism, Subject


class Fsdp2(Parallelism):
    """Each unit gathers its parameters for its forward and its backward."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._units = fsdp.units(subject.roots[0], subject.modules())
        self._held = self._parameters()
        if not subject.world.backend.has("reduce_avg"):
            for unit in self._units:
                next(iter(unit.modules.values())).set_force_sum_reduction_for_comms(True)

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
    def find_hints(self, model: nn.Module, hints: list[str]) -> Iterator[None]:
        dataflow = Dataflow(model, {(*c.modules,): c.parameters for c in self.casts() if c.modules})
        before = {name: p.detach().clone() for name, p in parameters_of(model).items()}
        with dataflow.watching():
            yield
        hints += [*dataflow.hints.values(), *lost_by_sharding(model, before)]

    def faults_at_start(self) -> Iterator[str]:
        yield from pitfalls.left_gathered(self._held, self._units)
        if len(self.subject.roots) == 1:  # Two stages of a pipeline each have their own copy.
            yield from pitfalls.tied_across_units(self.subject.parameters(), self.subject.names)
        yield from pitfalls.mixed_dtypes(self._held, self._units)

    def foreseen_faults(self, ranks: list[dict[str, Any]]) -> Iterator[str]:
        everywhere = [u for u in self._units if all({*u.modules} <= {*r["units"]} for r in ranks)]
        yield from pitfalls.uneven_use(everywhere, ranks)

    def watching(self, has_hints: bool) -> AbstractContextManager[None]:
        return pitfalls.freed_storage_named(self._units) if has_hints else nullcontext()

    def causes_of(self, error: BaseException) -> Iterator[str]:
        yield from pitfalls.freed_by_shape(error, self._held, self._units)

    def broken_invariants(self) -> Iterator[str]:
        yield from pitfalls.still_gathered(self._parameters(), self._held, self._units)

    def hints(self, step: int) -> Iterator[str]:
        kept = [unit for unit in self._units if unit.setting("reshard_after_backward") is False]
        if kept and step > 1:
            yield (
                f"{kept[0].name} has set_reshard_after_backward(False), so it misses the "
                "optimizer's update unless reshard() is called."
            )

    def gradient_hints(self, name: str, parameter: nn.Parameter) -> Iterator[str]:
        if not isinstance(parameter, DTensor):
            yield f"{name} is in no unit, so nothing averages its gradient. Hint: shard the root."
        unit = next((unit for unit in self._units if name in unit.parameters), None)
        if unit and (factor := unit.setting("gradient_divide_factor")):
            yield f"{unit.name} has the divide factor {factor:g}; if that is meant, pass divide_by."
