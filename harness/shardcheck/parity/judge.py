"""Judges one step once both sides have run their backward, and takes the optimizer's step."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.activations import Activations
from shardcheck.oracle.batches import Batch
from shardcheck.oracle.compare import Expected
from shardcheck.oracle.expectations import Expectations, Part
from shardcheck.oracle.masks import differing_masks
from shardcheck.oracle.reference import Reference, ReferenceStep
from shardcheck.oracle.sharing import exchange_each, exchange_or_raise, raise_if
from shardcheck.parallelisms.fsdp2.pitfalls import crossed_collectives, served
from shardcheck.parity.explaining import NOTHING_SHARDED, Explainer, Findings
from shardcheck.parity.gradients import Gradients
from shardcheck.parity.microbatches import mistake_in_accumulating
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.parallel_pass import Observed
from shardcheck.parity.program import Program
from shardcheck.parity.update import Update
from shardcheck.protocol.journal import Call
from shardcheck.world import record_collectives


class References(NamedTuple):
    """What all ranks' references showed, together."""

    noise: float
    """The largest rounding of a loss."""
    order: list[str]
    """The parameters that got a gradient, in the order of backward."""


class Judge:
    """Raises the first thing that differs, on every rank."""

    def __init__(
        self,
        program: Program,
        parallel: ParallelModel,
        update: Update,
        is_plain: bool,
        has_whole_units: bool,
    ) -> None:
        self._program, self._parallel, self._update = program, parallel, update
        self._world, self._topology = parallel.subject.world, parallel.subject.topology
        self._is_plain, self._has_whole_units = is_plain, has_whole_units

    def step(
        self,
        when: str,
        reference: Reference,
        batch: Batch,
        step: ReferenceStep,
        observed: Observed,
        dtype: torch.dtype,
        references: References,
        hints: list[str],
    ) -> Activations:
        __tracebackhide__ = True
        world, parallel = self._world, self._parallel
        expectations = Expectations(reference, step, dtype)
        expectations.add_up(self._parts(expectations), self._divisor, world.size)
        activations = Activations(world, self._topology, expectations, observed.seen)
        gradients, loss = (
            Gradients(parallel, expectations.gradients),
            expectations.loss(references.noise),
        )
        is_strict = self._has_whole_units and not observed.trace.of("all_to_all")
        ours = Findings(
            hints=hints,
            served=served(observed.trace),
            communicates=any(call.members for call in observed.trace),
            draws=observed.draws,
            microbatches=_microbatches(observed, step),
            gathers=[call.where for call in observed.trace.of("all_gather") if _is_users(call)],
            loss=None if observed.loss is None else float(observed.loss),
            wrong_activation=activations.wrong_whole() if is_strict else None,
            wrong_loss=self._wrong_loss(observed, loss),
            wrong_gradients=gradients.own,
            wrong_afterwards=next(self._wrong_afterwards(expectations), None),
        )
        ranks: list[Findings] = world.exchange(ours)
        gradients.merge([rank["wrong_gradients"] for rank in ranks], references.order)
        raise_if(crossed_collectives([rank["served"] for rank in ranks]), when)
        raise_if(differing_masks(self._topology, [rank["draws"] for rank in ranks]), when)
        accumulation = partial(mistake_in_accumulating, parallel.subject, reference, batch)
        explainer = Explainer(
            self._program, parallel, self._is_plain, when, ranks, activations, loss, accumulation
        )
        explainer.require_forward()
        self._update.give_host(
            self._right_gradients(gradients, expectations, explainer, references.order)
        )
        expectations.forget_gradients()
        if problem := self._update.step():
            explainer.fail(*problem)
        broken = parallel.ask(lambda each: each.broken_invariants())
        exchange_or_raise(world, next(iter(broken), None), when)
        return activations

    @property
    def _has_all_batches(self) -> bool:
        return bool(self._program.join) or len(self._topology.leaders) == 1

    def _parts(self, expectations: Expectations) -> Iterable[tuple[str, list[Part | None]]]:
        """For each parameter, the host's gradient of each batch."""
        sizes = {name: shape.numel() for name, shape in self._parallel.layout.shapes.items()}
        if self._has_all_batches:
            return ((name, [expectations.part(name)]) for name in sizes)
        leads = self._world.rank in self._topology.leaders
        return exchange_each(self._world, sizes, expectations.part if leads else lambda name: None)

    def _divisor(self, name: str) -> float:
        divide_by, batches = self._program.divide_by, len(self._topology.leaders)
        given = divide_by(name) if callable(divide_by) else divide_by or batches
        return given / batches if self._has_all_batches else given

    def _wrong_loss(self, observed: Observed, expected: Expected) -> str | None:
        if self._program.run or self._program.join or observed.loss is None:
            return None
        return expected.mismatch("the loss", shards.local_shard(observed.loss))

    def _wrong_afterwards(self, expectations: Expectations) -> Iterator[str]:
        yield from self._parallel.ask(lambda each: each.broken_invariants())
        buffers = self._parallel.buffers()
        for name, expected in expectations.buffers().items():
            if name in buffers and buffers[name].shape == expected.values.shape:
                part = shards.local_shard(buffers[name])
                yield from filter(None, [expected.mismatch(f"the buffer {name}", part)])

    def _right_gradients(
        self,
        gradients: Gradients,
        expectations: Expectations,
        explainer: Explainer,
        order: list[str],
    ) -> dict[str, torch.Tensor]:
        """The observed ones, whole, after `before_step`. Adam would blow up the host's rounding."""
        __tracebackhide__ = True
        update, communicates = self._update, explainer.communicates
        if gradients.wrong and not (self._program.before_step and gradients.may_be_mended()):
            explainer.fail_on(gradients)
        explainer.require_the_rest()
        start = gradients.expected
        if not gradients.wrong:
            raise_if(expectations.wrong_scale(whole := gradients.whole()), explainer.when)
            start = {name: Expected(v, 0.0, expectations.dtype) for name, v in whole.items()}
        if self._program.before_step:
            with record_collectives() as trace:
                after = update.before_step(start, order)
            communicates, whole = communicates or bool(trace), after.whole()
            if gradients.wrong:
                self._require_mended(gradients, after, explainer)
            if after.wrong:
                explainer.fail_after_before_step(after, update.returned)
            if gradients.wrong and not update.host_was_changed:
                raise_if(expectations.wrong_scale(whole), explainer.when)
        if self._is_plain and not any(self._world.exchange(communicates)):
            raise_if(NOTHING_SHARDED, explainer.when)
        return whole

    def _require_mended(self, before: Gradients, after: Gradients, explainer: Explainer) -> None:
        """Clipping makes a wrong scale look right. Then only the norm that it returns can tell."""
        __tracebackhide__ = True
        clips = self._update.host_was_changed
        if not any(each.disagreement() for each in before.replicas(list(before.wrong))):
            if after.wrong or clips:
                explainer.fail_on(before)
        elif clips and not after.wrong:
            explainer.require_same_norm(self._update.returned, after.slack)


def _microbatches(observed: Observed, step: ReferenceStep) -> int:
    """How many times as often as the reference's the modules ran."""
    ours, theirs = Counter(observed.seen.calls), Counter(step.exact.calls)
    return max((ours[name] // theirs[name] for name in ours if theirs[name]), default=1)


def _is_users(call: Call) -> bool:
    return not call.unit and "float" in call.dtype
