"""One training step of the sharded model, judged against the reference from the same start."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from shardcheck.oracle import randomness, shards
from shardcheck.oracle.compare import (
    Expected,
    ParityError,
    distance,
    largest,
    parameters_of,
    rounding,
)
from shardcheck.oracle.passes import Loss, Pass, copy_batch, require_scalar, watching
from shardcheck.oracle.reference import Reference, ReferenceStep
from shardcheck.parallelisms.fsdp2 import pitfalls
from shardcheck.parity.errors import exchange_or_raise, raise_if
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.protocol.wording import first_line
from shardcheck.world import Trace, World, record_collectives

Optimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class Training:
    """Steps the sharded model and the reference side by side."""

    def __init__(
        self,
        world: World,
        sharded: ParallelModel,
        reference: Reference,
        loss: Loss,
        optimizer: Optimizer,
        before_step: Callable[[Any], object] | None,
        divide_by: Callable[[str], float],
    ) -> None:
        self._world, self._sharded, self._reference = world, sharded, reference
        self._loss, self._before_step, self._divide_by = loss, before_step, divide_by
        self._values = sharded.start
        reference.load(self._values)
        self._optimizer = optimizer(_trainable(sharded.parameters))
        self._host_optimizer = optimizer(_trainable(parameters_of(reference.exact)))
        self._hints: list[str] = []
        self.losses: list[float] = []
        self.traces: list[Trace] = []

    def step(self, number: int, batch: Any, seed: int) -> None:
        __tracebackhide__ = True
        world, reference, when = self._world, self._reference, f"step {number}"

        # The references go first, so that a pitfall is named before it can hang the ranks.
        outcome = reference.run(batch, seed)
        self._hints += outcome.hints
        rounded = self._sharded.parallelism.take_rounded_inputs()
        problem = (
            pitfalls.containers_copied_by_cast(outcome)
            or pitfalls.inputs_changed_by_cast(rounded, outcome, reference.dtype)
            or reference.unexplained_noise(outcome)
        )
        if outcome.unreplayable:
            problem = pitfalls.UNREPLAYABLE.format(outcome.unreplayable)
        noise = distance(outcome.exact.loss, outcome.native.loss)
        ours = {"calls": outcome.exact.calls, "gradients": outcome.gradients, "noise": noise}
        ranks = exchange_or_raise(world, problem, when, ours)
        raise_if(pitfalls.uneven_use(self._sharded.units, ranks), when)
        on_hosts = [rank["gradients"] for rank in ranks]
        gradients = reference.expected_gradients(on_hosts, self._divide_by)
        loss = reference.expected_loss(outcome, max(rank["noise"] for rank in ranks))

        # Both ways of clearing are tried: zeroed gradients make FSDP2 accumulate.
        for parameter in self._sharded.parameters.values():
            if number % 2 == 0 and parameter.grad is not None:
                shards.local(parameter.grad).zero_()
            else:
                parameter.grad = None
        seen, drew_on_device = self._run(outcome, batch, seed, when)

        held = self._sharded.parameters
        observed = {
            name: shards.local_shard(p.grad) for name, p in held.items() if p.grad is not None
        }
        problem = next(self._problems(outcome, seen, loss, gradients, observed), None)
        if problem and drew_on_device:
            self._hints.append(
                pitfalls.UNREPLAYABLE.format("the model draws from the device's generator")
            )
        if problem and number > 1:
            self._hints += pitfalls.stale_hints(self._sharded.units)
        served: dict[str, list[str]] = {}
        for call in self.traces[-1]:
            if call.unit:
                served.setdefault(call.group, []).append(f"{call.op} of {call.unit}")
        ours = {
            "problem": problem and self._explained(problem),
            "served": served,
            "gradients": observed,
        }
        ranks = world.exchange(ours)
        raise_if(pitfalls.crossed_collectives([rank["served"] for rank in ranks]), when)
        for index, rank in enumerate(ranks):
            raise_if(rank["problem"], f"{when}, rank {index}")
        whole = self._sharded.assemble([rank["gradients"] for rank in ranks])
        raise_if(reference.wrong_scale(whole, on_hosts, self._divide_by), when)
        self._update(whole, when)

    def _run(self, outcome: ReferenceStep, batch: Any, seed: int, when: str) -> tuple[Pass, bool]:
        __tracebackhide__ = True
        sharded, device = self._sharded, self._world.device
        batch = copy_batch(batch, device)
        randomness.seed_host(seed)
        before = randomness.device_state(device)
        with ExitStack() as stack:
            if outcome.is_random:
                stack.enter_context(randomness.drawn_on_the_host())
            if self._hints:
                stack.enter_context(pitfalls.freed_storage_named(sharded.units))
            modules = {name: m for unit in sharded.units for name, m in unit.modules.items()}
            seen = stack.enter_context(watching(modules))
            self.traces.append(trace := stack.enter_context(record_collectives()))
            try:
                loss = require_scalar(self._loss(sharded.entry, batch))
                if not outcome.exact.ran_own_backward:
                    trace.note("backward")
                    loss.backward()
            except (RuntimeError, AssertionError, ValueError, IndexError) as error:
                named = pitfalls.freed_by_shape(error, sharded.parameters, sharded.units)
                if not (named or self._hints):
                    raise
                raised = first_line(str(error))
                if not isinstance(error, ParityError):
                    raised = f"torch raised {type(error).__name__}: {raised}"
                text = self._explained("\n".join(filter(None, [named, raised])))
                raise ParityError(f"{when}, rank {self._world.rank}: {text}") from error
        seen.loss = shards.local(loss).reshape(())
        self.losses.append(float(seen.loss))
        after = randomness.device_state(device)
        return seen, before is not None and after is not None and not torch.equal(before, after)

    def _explained(self, problem: str) -> str:
        if not self._hints:
            return problem
        return "\n".join([*self._hints, f"What went wrong: {problem}"])

    def _problems(
        self,
        outcome: ReferenceStep,
        seen: Pass,
        loss: Expected,
        gradients: dict[str, Expected],
        observed: dict[str, shards.LocalShard],
    ) -> Iterator[str]:
        """In the order that they happened, so that the first is the cause."""
        sharded = self._sharded
        for name, tensor in seen.activations.items():
            found = self._reference.expected_activation(outcome, name)
            if found and found[1].shape == tensor.shape:  # Sequence parallelism splits them.
                expected, ordinary = found
                part = shards.local_shard(shards.local_shard(tensor)["values"].where(ordinary, 0))
                yield from filter(None, [expected.mismatch(name, part)])
        yield from filter(None, [loss.mismatch("the loss", shards.local_shard(seen.loss))])
        wrong = {}
        for name, parameter in sharded.parameters.items():
            if problem := _gradient_problem(
                name, parameter, gradients.get(name), observed.get(name)
            ):
                wrong[name] = "\n".join(
                    [problem, *pitfalls.gradient_hints(name, parameter, sharded.units)]
                )
        gathered = pitfalls.still_gathered(sharded.model, sharded.parameters, sharded.units)
        if wrong:
            first, *others = wrong
            listed = ", ".join(others[:8]) + ", ..." * (len(others) > 8)
            more = listed and f"also wrong: {listed}"
            yield "\n".join(filter(None, [wrong[first], more, gathered]))
        yield from filter(None, [gathered])
        buffers = sharded.buffers()
        for name, expected in self._reference.expected_buffers().items():
            if name in buffers and buffers[name].shape == expected.values.shape:
                yield from filter(
                    None,
                    [expected.mismatch(f"the buffer {name}", shards.local_shard(buffers[name]))],
                )

    def _update(self, gradients: dict[str, torch.Tensor], when: str) -> None:
        """Step both optimizers on the observed gradients: Adam would blow up their rounding."""
        __tracebackhide__ = True
        sharded, exact = self._sharded, self._reference.exact
        on_host = parameters_of(exact)
        for name, parameter in on_host.items():
            parameter.grad = gradients[name].to(parameter.dtype) if name in gradients else None
        for model, optimizer in ((sharded.entry, self._optimizer), (exact, self._host_optimizer)):
            if self._before_step:
                self._before_step(model)
            optimizer.step()
        gathered = pitfalls.still_gathered(sharded.model, sharded.parameters, sharded.units)
        ranks = exchange_or_raise(self._world, gathered, when, sharded.local_shards())
        for name, parameter in sharded.parameters.items():
            wanted, dtype, allowed = on_host[name].detach(), parameter.dtype, 0.0
            if name in gradients:
                update = largest(wanted - self._values[name])
                storing = torch.finfo(dtype).eps * largest(wanted)
                allowed = 5 * rounding(dtype) * update + 2 * storing
            expected = Expected(wanted, allowed, dtype)
            for index, rank in enumerate(ranks):
                problem = expected.mismatch(f"the updated {name}", rank[name])
                raise_if(problem and self._explained(problem), f"{when}, rank {index}")
        self._values = sharded.assemble(ranks) | sharded.buffers()
        self._reference.load(self._values)


def _trainable(parameters: dict[str, nn.Parameter]) -> list[nn.Parameter]:
    """Frozen ones too, since the loss may thaw them."""
    return [parameter for parameter in parameters.values() if parameter.is_floating_point()]


def _gradient_problem(
    name: str, parameter: nn.Parameter, expected: Expected | None, got: shards.LocalShard | None
) -> str | None:
    if got is None or parameter.grad is None:
        missing = f"the optimizer's {name} has no gradient, but the unsharded model's has"
        return missing if expected else None
    if expected is None:
        spurious = f"{name} has a gradient, but the unsharded model's has none"
        return spurious if got["values"].any() else None
    layouts = [
        (t.shape, t.dtype, got["values"].dtype, getattr(t, "placements", None))
        for t in (parameter.grad, parameter)
    ]
    if layouts[0] != layouts[1] or got["values"].dtype != parameter.dtype:
        return (
            f"the gradient of {name} is laid out as {layouts[0]}, and the parameter as {layouts[1]}"
        )
    return expected.mismatch(f"the gradient of {name}", got)
