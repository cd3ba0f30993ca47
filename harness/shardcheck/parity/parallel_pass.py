"""One forward and backward of the parallel model, with the reference's random numbers."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat.modules import is_compiled
from shardcheck.oracle import randomness, shards
from shardcheck.oracle.batches import Batch
from shardcheck.oracle.masks import Replay
from shardcheck.oracle.passes import Pass, copy_batch, require_scalar, watching
from shardcheck.oracle.reference import UNREPLAYABLE, ReferenceStep
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Program
from shardcheck.world import Trace, record_collectives


@dataclass
class Observed:
    """What the pass showed."""

    seen: Pass
    trace: Trace
    loss: torch.Tensor | None
    """None if `run` gave none."""
    draws: dict[str, list[str]] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)


class ParallelPass:
    """Runs the user's `run`, or else the loss and its backward."""

    def __init__(self, program: Program, parallel: ParallelModel, mirrors: bool) -> None:
        """A pass `mirrors` the reference's if it is the same code on the same batch, unsplit."""
        self._program, self._parallel, self._mirrors = program, parallel, mirrors
        self._world, self._topology = parallel.subject.world, parallel.subject.topology
        self.watched: dict[str, nn.Module] = {}

    def __call__(
        self, batch: Batch, step: ReferenceStep, dtype: torch.dtype, has_hints: bool
    ) -> Observed:
        __tracebackhide__ = True
        world, topology = self._world, self._topology
        own = copy_batch(batch.own, world.device)
        shares = [(topology.places[world.rank][n], topology.sizes[n]) for n in topology.others]
        replay = Replay(step.masks, dtype, self._parallel.seeding, batch.seed, shares)
        if not self._mirrors:
            world.backend.seed(batch.seed)
        randomness.seed_host(batch.seed)
        before = randomness.device_state(world.device)
        with ExitStack() as stack:
            if step.is_random:
                masks = randomness.draw_mask if self._mirrors else replay
                stack.enter_context(randomness.drawn_on_the_host(masks))
            for parallelism in self._parallel.parallelisms:
                stack.enter_context(parallelism.watching(has_hints))
            seen = stack.enter_context(watching(self.watched))
            trace = stack.enter_context(record_collectives())
            loss = self._forward_and_backward(own, step.exact, trace)
        if isinstance(loss, DTensor):
            loss = loss.full_tensor()
        is_scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1
        observed = Observed(
            seen, trace, shards.local(loss).reshape(()) if is_scalar else None, replay.draws
        )
        after = randomness.device_state(world.device)
        if replay.lost:
            why = f"the unsharded model has no input like that of the dropout at {replay.lost}"
            observed.hints.append(UNREPLAYABLE.format(why))
        elif before is not None and after is not None and not (step.masks or before.equal(after)):
            observed.hints.append(
                UNREPLAYABLE.format("the model draws from the device's generator")
            )
        elif step.is_random and not (step.masks or self._mirrors):
            observed.hints.append(
                "the model draws other random numbers than dropout's. They equal the unsharded "
                "model's only if each rank draws them all, whole. Hint: pass them in the batch."
            )
        return observed

    def _forward_and_backward(self, batch: Any, on_host: Pass, trace: Trace) -> Any:
        __tracebackhide__ = True
        if self._program.run:
            return self._program.run(self._parallel.parallel, batch)
        loss = require_scalar(self._program.loss(self._parallel.entry, batch))
        if loss.requires_grad and not on_host.ran_own_backward:
            trace.note("backward")
            loss.backward()
        return loss


def clear_gradients(parallel: ParallelModel, step: int) -> None:
    """Both ways are tried in turn: zeroed gradients make FSDP2 accumulate."""
    for parameter in parallel.parameters:
        if step % 2 == 0 and parameter.grad is not None and not parameter.grad.is_sparse:
            shards.local(parameter.grad).zero_()
        else:
            parameter.grad = None


def comparable_modules(parallel: ParallelModel) -> dict[str, nn.Module]:
    """Those that the unsharded model has too, and that compute what they do there."""
    subject, found = parallel.subject, dict[str, nn.Module]()
    present = {*parallel.layout.pieces, *parallel.parameters.values()}
    absent = [name for name in parallel.layout.shapes if name not in present]
    # A stage has only part of the root. With no peers, what is absent is asked of other ranks.
    partial = {n[:at] for n in absent if subject.topology.others for at in (0, *_dots(n))}
    compiled = {m for outer in subject.modules() if is_compiled(outer) for m in outer.modules()}
    for module, name in subject.modules().items():
        if subject.names.has(name) and name not in partial and module not in compiled:
            found.setdefault(name, module)
    return found


def _dots(name: str) -> list[int]:
    return [at for at, character in enumerate(name) if character == "."]
