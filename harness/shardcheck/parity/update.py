"""From the gradients to the next step's parameters: `before_step`, and then the optimizer."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardcheck.compat.tensors import storage_id
from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected, largest, parameters_of, rounding
from shardcheck.oracle.reference import gradients_of
from shardcheck.oracle.replicas import Replicas
from shardcheck.parity.gradients import Gradients
from shardcheck.parity.optimizers import Optimizers
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Program
from shardcheck.world import World, as_one_process, record_collectives

_NO_LIBRARY = "No backend type associated with device type cpu"


class Update:
    """Does the same to the parallel model and to the host's copy."""

    def __init__(
        self,
        world: World,
        program: Program,
        parallel: ParallelModel,
        host: nn.Module,
        is_alone: bool,
    ) -> None:
        """Unless it `is_alone`, the host's copy sees the real groups."""
        self._world, self._before_step, self._parallel = world, program.before_step, parallel
        self.host, self._is_alone = host, is_alone
        self.optimizers = Optimizers(program.optimizer, parallel.parameters)
        self._alone: Callable[[], Any] = (
            partial(as_one_process, world) if is_alone else lambda: nullcontext({})
        )
        build = partial(Optimizers, program.optimizer, parameters_of(host).values())
        self.host_optimizers = build()  # Not alone: a learning rate may grow with the world.
        if self.host_optimizers.divide_the_work():
            with self._alone():
                whole = build()
            self.host_optimizers = whole.with_settings_of(self.host_optimizers)
        self.returned: list[Any] = []
        """What `before_step` last returned for the parallel model, and for the host's."""
        self.host_was_changed = False

    def give_host(self, gradients: dict[str, torch.Tensor]) -> None:
        for name, parameter in parameters_of(self.host).items():
            given = gradients.get(name)
            parameter.grad = None if given is None else given.to(parameter.dtype, copy=True)

    def before_step(self, start: dict[str, Expected], order: list[str]) -> Gradients:
        """Run the user's function on both, the host's from the gradients in `start`."""
        __tracebackhide__ = True
        assert self._before_step
        self.returned = [self._before_step(self._parallel.entry), None]
        if self._is_alone:
            return self._against_host(start, order, self._alone)
        # The host's collectives are real here, and may be meant for a sum over shards.
        alone = partial(as_one_process, self._world)
        try:
            with record_collectives() as trace:
                gradients = self._against_host(start, order, self._alone)
        except RuntimeError as error:
            if _NO_LIBRARY not in str(error):
                raise
            return self._against_host(start, order, alone)
        if gradients.wrong and any(self._world.exchange(bool(trace))):
            return self._against_host(start, order, alone)
        return gradients

    def _against_host(
        self, start: dict[str, Expected], order: list[str], around: Callable[[], Any]
    ) -> Gradients:
        __tracebackhide__ = True
        self.give_host({name: expected.values for name, expected in start.items()})
        self.returned[1] = self._before_step_on_host(start, around)
        on_host, expected = gradients_of(self.host), {}
        self.host_was_changed = any(
            name not in on_host or not on_host[name].equal(before.values.to(on_host[name].dtype))
            for name, before in start.items()
        )
        for name, values in on_host.items():
            before = start.get(name, Expected(values, 0.0, values.dtype))
            shrunk = largest(values) / (largest(before.values) or 1.0)
            allowed = before.allowed * shrunk + 2 * rounding(before.dtype) * largest(values)
            expected[name] = replace(before, values=values, allowed=allowed)
        gradients = Gradients(self._parallel, expected, " after before_step")
        gradients.merge(self._world.exchange(gradients.own), order)
        return gradients

    def _before_step_on_host(self, start: dict[str, Expected], around: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        assert self._before_step
        parameters = {n: p for n, p in parameters_of(self.host).items() if p.grad is not None}
        storages = {
            name: storage_id(p.grad) for name, p in parameters.items() if p.grad is not None
        }
        with around() as reduced:
            returned = self._before_step(self.host)
        for name, parameter in parameters.items():
            # A mean of one term is that term, even if the code divides by a number of its own.
            size, whole = reduced.get(storages[name], 1), start[name].values.to(parameter.dtype)
            if (
                size > 1
                and parameter.grad is not None
                and whole.allclose(parameter.grad * size, atol=0)
            ):
                parameter.grad = whole.clone()
        return returned

    def step(self) -> tuple[int, str] | None:
        """Step on the gradients that each has now. Returns a rank and its first wrong parameter."""
        parallel, layout, on_host = self._parallel, self._parallel.layout, parameters_of(self.host)
        settings, stepped = dict(self._differing_settings()), set(gradients_of(self.host))
        self.optimizers.step(nullcontext())
        self.host_optimizers.step(self._alone())
        self.host.zero_grad()
        problem = None
        for name, ranks in layout.gather(lambda name: layout.own(name, torch.detach)):
            if parts := [part for rank in ranks for part in rank]:
                wanted, before = on_host[name].detach(), parallel.values[name]
                expected = Expected(wanted, 0.0, dtype := parts[0]["values"].dtype)
                if name in stepped:
                    storing = torch.finfo(dtype).eps * largest(wanted)
                    expected.allowed = 5 * rounding(dtype) * largest(wanted - before) + 2 * storing
                problem = problem or self._wrong_update(name, ranks, expected, before)
                parallel.values[name] = shards.assemble(parts, wanted.shape)
        if not problem:
            return None
        name, rank, lines = problem
        cause = self._world.exchange(settings.get(name))[rank]
        verdict = f", but {cause}" if cause else ", so look at the optimizer"
        return rank, "\n".join([*lines, f"its gradient was right{verdict}"])

    def _wrong_update(
        self,
        name: str,
        ranks: list[list[shards.LocalShard]],
        expected: Expected,
        before: torch.Tensor,
    ) -> tuple[str, int, list[str]] | None:
        topology = self._parallel.subject.topology
        for rank, part in ((rank, part) for rank, own in enumerate(ranks) for part in own):
            if problem := expected.mismatch(f"the updated {name}", part):
                lines = [problem]
                change = part["values"].double() - shards.take(before, part["bounds"])
                ratio = replace(expected, values=expected.values - before).ratio(
                    part | {"values": change}
                )
                if ratio is not None:
                    lines.append(f"  it moved {ratio:.4g} times as far as it should")
                return name, rank, lines + Replicas(topology, expected, ranks).disagreement()[:1]
        return None

    def _differing_settings(self) -> Iterator[tuple[str, str]]:
        ours, theirs = self.optimizers.settings(), self.host_optimizers.settings()
        kinds = self.optimizers.kinds() | self.host_optimizers.kinds()
        for name, parameter in parameters_of(self.host).items():
            for piece in self._parallel.layout.pieces.get(name, ()):
                own, wanted = ours.get(piece.owner, {}), theirs.get(parameter, {})
                if bool(own) != bool(wanted):
                    side = "parallel" if own else "unsharded"
                    yield name, f"only the {side} model's optimizer holds it"
                elif (kind := kinds.get(piece.owner)) != kinds.get(parameter):
                    yield (
                        name,
                        f"its optimizer is {kind}, and the unsharded model's is {kinds[parameter]}",
                    )
                elif keys := [key for key in own if own[key] != wanted.get(key, own[key])]:
                    key = "lr" if "lr" in keys else keys[0]
                    what = "learning rate" if key == "lr" else key
                    values = f"{own[key]}, and the unsharded model's is {wanted[key]}"
                    yield name, f"its {what} is {values}"
