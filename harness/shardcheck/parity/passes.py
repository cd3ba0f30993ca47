"""One forward and backward of a host copy or of the parallel model, and its record."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardcheck.compat.modules import is_compiled
from shardcheck.oracle import randomness, shards
from shardcheck.oracle.masks import MaskReplay
from shardcheck.oracle.record import Record, partly_held
from shardcheck.oracle.recorder import StepRecorder, number
from shardcheck.parity.batches import Batch, copy_batch
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Loss, Program
from shardcheck.world import Trace, record_collectives


def run_on_host(
    model: nn.Module, loss: Loss, batch: Any, watched: Iterable[str]
) -> tuple[Record, bool]:
    """Runs a loss on the host. Returns its record, and whether it ran its own backward."""
    model.zero_grad()
    with (recorder := StepRecorder()).watching(
        {n: model.get_submodule(n) for n in watched}
    ) as record:
        value = _require_scalar(loss(model, batch))
        ran_own_backward = any(parameter.grad is not None for parameter in model.parameters())
        if not ran_own_backward and value.requires_grad:
            value.backward()
    if not recorder.is_backwards_own(value):
        record.losses = [value]
    record.losses = [each.detach().reshape(()) for each in record.losses]
    return record, ran_own_backward


def _require_scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise TypeError(f"loss(model, batch) must return a tensor of one element, not {got:.200}")
    return loss


@dataclass
class ParallelPass:
    """What one forward and backward of the parallel model showed."""

    recorder: StepRecorder
    trace: Trace
    loss: float
    """The loss that `run` returned, or NaN if it returned none."""
    is_loss_returned: bool
    """Whether the record has that in the place of what backward started from."""


def run_in_parallel(
    program: Program,
    parallel: ParallelModel,
    batch: Batch,
    reference: Record,
    runs_backward: bool,
    is_at_risk: bool,
) -> ParallelPass:
    """The user's `run`, or else the loss and its backward, with the reference's masks."""
    __tracebackhide__ = True
    world, topology = parallel.subject.world, parallel.subject.topology
    own, recorder = copy_batch(batch.own, world.device), StepRecorder()
    shares = [(topology.places[world.rank][n], topology.sizes[n]) for n in topology.others]
    recorder.begin(record := Record(dtype=reference.dtype), MaskReplay(reference.masks, shares))
    recorder.seeding = lambda: parallel.seeding if torch.initial_seed() == batch.seed else ""
    world.backend.seed(batch.seed)
    randomness.seed_host(batch.seed)
    recorder.seeds.look_at(world.device)
    with ExitStack() as stack:
        for parallelism in parallel.parallelisms:
            stack.enter_context(parallelism.watching(is_at_risk))
        stack.enter_context(recorder.watching(_comparable_modules(parallel)))
        trace = stack.enter_context(record_collectives())
        if program.run:
            loss = program.run(parallel.parallel, own)
        else:
            loss = _require_scalar(program.loss(parallel.entry, own))
            if loss.requires_grad and runs_backward:
                trace.note("backward")
                loss.backward()
    recorder.seeds.look_at(world.device)
    if isinstance(loss, float):
        loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
    value, is_returned = math.nan, False
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        value, is_returned = number(loss), not recorder.is_backwards_own(loss)
    if is_returned or (program.run and math.isnan(value)):
        record.losses = (
            [torch.tensor(value, dtype=torch.float64, device="cpu")] if is_returned else []
        )
    return ParallelPass(recorder, trace, value, is_returned)


def clear_gradients(parallel: ParallelModel, step: int) -> None:
    """Clears the gradients, by turns to None and to zero.

    Zeroed gradients make FSDP2 accumulate.
    """
    for parameter in parallel.parameters:
        if step % 2 == 0 and parameter.grad is not None and not parameter.grad.is_sparse:
            shards.local(parameter.grad).zero_()
        else:
            parameter.grad = None


def _comparable_modules(parallel: ParallelModel) -> dict[str, nn.Module]:
    """Returns the modules that the unsharded model has too, and that compute what they do there."""
    subject, modules = parallel.subject, parallel.subject.modules()
    present = {*parallel.layout.pieces, *parallel.parameters.values()}
    # With no peers, what is absent is asked of other ranks.
    partial = partly_held(parallel.layout.shapes, present) if subject.topology.others else set()
    compiled = {inner for outer in modules if is_compiled(outer) for inner in outer.modules()}
    return {
        name: module  # The last of one name is what the others wrap.
        for module, name in modules.items()
        if subject.names.has(name) and name not in partial and module not in compiled
    }
