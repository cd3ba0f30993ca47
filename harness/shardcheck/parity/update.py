"""From the gradients to the next step's parameters: `before_step`, and then the optimizer."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardcheck.compat.tensors import storage_id
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.record import Parts, Record, Reference, whole_parts
from shardcheck.oracle.recorder import StepRecorder, number
from shardcheck.oracle.replicas import disagreement
from shardcheck.oracle.tensors import gradients_of, largest, parameters_of
from shardcheck.oracle.tolerance import rounding
from shardcheck.parity.comparison import Comparison
from shardcheck.parity.optimizers import Optimizers
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Program
from shardcheck.world import as_one_process, record_collectives


def record_gradients(parallel: ParallelModel) -> tuple[Parts, list[Difference]]:
    """Records the gradients, with a difference for any that is laid out unlike its parameter."""
    held: dict[Any, Any] = {owner: shards.settled_gradient(owner) for owner in parallel.parameters}
    pieces, faults = parallel.layout.pieces, []
    for owner, gradient in held.items():
        ours, wanted = (
            (t.shape, t.dtype, shards.local(t).dtype, getattr(t, "placements", None))
            for t in (owner if gradient is None else gradient, owner)
        )
        if ours != wanted:
            name, rank = parallel.parameters[owner], parallel.subject.world.rank
            text = f"the gradient of {name} is laid out as {ours}, and the parameter as {wanted}"
            faults.append(Difference(Kind.LAYOUT, text, rank))
    return {n: [p.gradient(held[p.owner]) for p in own] for n, own in pieces.items()}, faults


class Update:
    """Does the same to the parallel model and, as in one process, to the host's copy."""

    def __init__(self, program: Program, parallel: ParallelModel, host: nn.Module) -> None:
        self._world, self._program, self._parallel = parallel.subject.world, program, parallel
        self.host, self.optimizers = host, Optimizers(program.optimizer, parallel.parameters)
        build = partial(Optimizers, program.optimizer, parameters_of(host).values())
        self.host_optimizers = build()  # Not alone: a learning rate may grow with the world.
        if self.host_optimizers.divide_the_work():
            with as_one_process(self._world):
                whole = build()
            self.host_optimizers = whole.with_settings_of(self.host_optimizers)
        self.communicates = self.hid_the_scale = False

    def take_gradients(self, backward: Comparison) -> None:
        """Judges the gradients before and after `before_step`, and gives them to the host's copy.

        On its own gradients, Adam would hide a wrong scale and blow up the host's rounding.
        """
        __tracebackhide__ = True
        found, judged = backward.verdict(), backward
        # `before_step` may finish a reduction, so a wrong value waits for what it leaves.
        wrong = backward.evidence.wrong(Kind.GRADIENT)
        if found and not (self._program.before_step and wrong and all(m.sample for m in wrong)):
            backward.fail()
        if self._program.before_step:
            judged = self._before_step(backward, is_pending=bool(found))
        self._give_host(self._whole(judged.record.gradients))

    def _whole(self, gradients: Parts) -> dict[str, torch.Tensor]:
        return self._parallel.layout.assemble(
            lambda name: [part for part in gradients.get(name, ()) if part["values"] is not None]
        )

    def _give_host(self, gradients: dict[str, torch.Tensor]) -> None:
        for name, parameter in parameters_of(self.host).items():
            given = gradients.get(name)
            parameter.grad = None if given is None else given.to(parameter.dtype, copy=True)

    def _before_step(self, backward: Comparison, is_pending: bool) -> Comparison:
        __tracebackhide__ = True
        if is_pending:
            start = {
                name: own[0]["values"] for name, own in backward.reference.own.gradients.items()
            }
        else:
            start = self._whole(backward.record.gradients)
        with record_collectives() as trace:
            ours = self._call_before_step(self._parallel.entry)
        self.communicates |= bool(trace)
        theirs, has_changed = self._on_host(start)
        gradients, faults = record_gradients(self._parallel)
        record = replace(backward.record, gradients=gradients, moment=" after before_step")
        reference, rerun = backward.reference, backward.rerun
        if has_changed or not is_pending:
            reference, rerun = self._reference_after(backward, start, is_pending)
        record.norms, reference.own.norms = ours, theirs
        after = replace(
            backward,
            reference=reference,
            record=record,
            rerun=rerun,
            facts=lambda: backward.facts() | {Fact.CHANGED_BY_BEFORE_STEP: has_changed},
        )
        after.own = replace(
            backward.own,
            measures=after.own.measures,
            products=after.own.products,
            slack=after.own.slack,
            faults=[*backward.own.faults, *faults],
        )
        if not (
            is_pending or any(m.is_wrong for m in after.own.measures if m.kind == Kind.GRADIENT)
        ):
            # Right gradients need no norm to vouch for them, and what was returned may be none.
            after.own.measures = [m for m in after.own.measures if m.kind != Kind.CLIPPING_NORM]
        found = after.verdict()
        has_norm = all(self._world.exchange(bool(ours) and ours.keys() == theirs.keys()))
        if is_pending and (found or (has_changed and not has_norm)):
            before = backward.full_evidence()
            if not any(disagreement(measure, before) for measure in before.wrong(Kind.GRADIENT)):
                backward.fail()  # No reduction was still to come.
            self.hid_the_scale = True
        if found:
            after.fail()
        return after

    def _call_before_step(self, model: nn.Module) -> dict[str, list[float]]:
        """Returns its norms."""
        __tracebackhide__ = True
        assert self._program.before_step
        with (recorder := StepRecorder()).install():
            returned = self._program.before_step(model)
        if isinstance(returned, torch.Tensor) and returned.numel() == 1:
            returned = number(returned)
        if isinstance(returned, float):
            return {"the norm that before_step returned": [returned, 1.0]}
        return recorder.record.norms

    def _on_host(self, start: dict[str, torch.Tensor]) -> tuple[dict[str, list[float]], bool]:
        """Runs `before_step` on the host, and also returns whether it changed the gradients."""
        __tracebackhide__ = True
        self._give_host(start)
        storages = {name: storage_id(g) for name, g in gradients_of(self.host).items()}
        with as_one_process(self._world) as reduced:
            norms = self._call_before_step(self.host)
        now, has_changed = gradients_of(self.host), False
        for name, storage in storages.items():
            size, whole = reduced.get(storage, 1), start[name].to(now.get(name, start[name]).dtype)
            # A mean of one term is that term, even if the code divides by a number of its own.
            if size > 1 and name in now and whole.allclose(now[name] * size, atol=0):
                now[name].copy_(whole)
            has_changed |= name not in now or not now[name].equal(whole)
        return norms, has_changed

    def _reference_after(
        self, backward: Comparison, start: dict[str, torch.Tensor], is_pending: bool
    ) -> tuple[Reference, list]:
        """Returns the reference for the gradients after `before_step`.

        From the reference's own gradients, their noise shrinks with them.
        """
        gradients = gradients_of(self.host)
        reference = Reference([replace(backward.reference.own, gradients=whole_parts(gradients))])
        reference.slack = 2 * rounding(backward.own.dtype) + backward.reference.slack
        noise = {m.name: m for m in backward.rerun if m.kind == Kind.GRADIENT and is_pending}
        rerun = [measure for measure in backward.rerun if measure.kind != Kind.GRADIENT]
        for name, values in gradients.items():
            reference.scales[name] = 2 * largest(values)
            if before := noise.get(name):
                shrunk = largest(values) / (largest(start[name]) or 1.0)
                reference.scales[name] += before.scale * shrunk
                error, allowed = before.error * shrunk, before.allowed * shrunk
                rerun.append(Measure(Kind.GRADIENT, name, error, allowed, reference.scales[name]))
        return reference, rerun

    def step(self) -> tuple[Reference, Record]:
        """Steps the sharded model and the reference, on the gradients that each has now."""
        parallel, layout, on_host = self._parallel, self._parallel.layout, parameters_of(self.host)
        reference = Record(dict(layout.shapes), whole_parts(parallel.values))
        reference.gradients = {name: [] for name in gradients_of(self.host)}
        reference.settings = dict(_by_name(self.host_optimizers, on_host))
        owners = {name: pieces[0].owner for name, pieces in layout.pieces.items()}
        record = Record(settings=dict(_by_name(self.optimizers, owners)))
        self.optimizers.step(nullcontext())
        self.host_optimizers.step(as_one_process(self._world))
        self.host.zero_grad()
        reference.updated = whole_parts({name: p.detach() for name, p in on_host.items()})
        record.updated = {name: layout.own(name, torch.detach) for name in layout.pieces}
        return Reference([reference]), record


def _by_name(optimizers: Optimizers, parameters: dict) -> Iterator[tuple[str, dict]]:
    settings = optimizers.settings()
    return ((name, settings[each]) for name, each in parameters.items() if each in settings)
