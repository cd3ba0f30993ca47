"""Training steps of the parallel model, each judged against the reference from the same start."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardcheck.compat.modules import is_compiled
from shardcheck.oracle import measures, shards, tolerance
from shardcheck.oracle.differences import could_not_fail
from shardcheck.oracle.findings import Difference, Evidence, Findings, Measure
from shardcheck.oracle.kinds import MEASURED, Fact, Kind
from shardcheck.oracle.recorder import number
from shardcheck.oracle.tensors import dtype_name, parameters_of
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.fsdp2.faults import crossed_collectives, served
from shardcheck.parallelisms.pipeline import stages_in
from shardcheck.parity.batches import Batch, Batches
from shardcheck.parity.comparison import Comparison
from shardcheck.parity.copies import ModelCopies
from shardcheck.parity.default_shard import default_shard
from shardcheck.parity.exchange import errors_explained, exchange_or_raise, raise_if
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.passes import ParallelPass, clear_gradients, run_in_parallel
from shardcheck.parity.program import Program
from shardcheck.parity.reference import HostCopies, HostStep, unreplayable
from shardcheck.parity.reference_gradients import microbatch_gradients, reference_of
from shardcheck.parity.update import Update, record_gradients
from shardcheck.parity.whole_model import WholeModel
from shardcheck.world import Trace, World, as_one_process


@dataclass
class Parity:
    """What a successful check leaves, for further assertions."""

    model: Any
    """The sharded model after its last step, gradients included."""
    losses: list[float]
    """This rank's loss at each step. NaN where `run` returned none."""
    traces: list[Trace]
    """The collectives of each step's forward and backward."""
    compared: list[str]
    not_compared: list[str]
    changed: list[str]
    """What was changed in the program to run it. All three are this rank's, in words."""


class Training:
    """Steps the parallel model and the reference side by side."""

    def __init__(
        self, world: World, program: Program, first_step: int = 1, built_from: int = 0
    ) -> None:
        """The model is `built_from` this much more than the program's seed."""
        __tracebackhide__ = True
        self._world, self._program = world, program
        self._topology = topology = Topology(world.size, program.mesh, program.data_parallel)
        self._batches = Batches(program.batch, program.join, topology, world.rank, program.seed)
        self._copies = copies = ModelCopies(program.model, seed := program.seed + built_from)
        self._drawn = {first_step: (first := self._batches.draw(first_step))}
        self.not_compared, self._changed = list[str](), list[str]()
        if not (shard := program.shard):
            shard, self.not_compared = default_shard(world, topology, copies, first.own, program)
        self.parallel = ParallelModel(world, topology, copies, shard, seed, bool(program.run))
        if stages_in(self.parallel.parallel) and not program.run:
            raise ValueError("shard() returned a pipeline, so pass `run`, which steps its schedule")
        self._follow_parallel_model()
        self.update = Update(program, self.parallel, self.reference.exact)
        self._losses, self._traces = list[float](), list[Trace]()
        self._has_gradients = self._has_trained = False
        self._compared, self._communicates = set[Kind](), False

    def _follow_parallel_model(self) -> None:
        """Make the reference, frozen and cast as the parallel model is now."""
        self._whole = WholeModel(self.parallel)
        self.reference = HostCopies(self._copies, self._whole, self._program.loss)
        self._load_reference()

    def carry_on_from(self, earlier: "Training") -> None:
        """Goes on from an earlier training, after a load.

        The reference and its optimizer are those that have run all along.
        """
        layout, reference = self.parallel.layout, earlier.reference
        self.parallel.values = layout.assemble(partial(layout.own, read=torch.detach))
        self._follow_parallel_model()
        self.reference.carry_on_from(reference)
        self.update.host = earlier.update.host
        self.update.host_optimizers = earlier.update.host_optimizers
        self._load_reference()

    def history(self) -> list[Any]:
        """What the reference has gathered, for a rank that was not there."""
        optimizers = [each.state_dict() for each in self.update.host_optimizers.stateful()]
        modules = (*self.reference.exact.modules(), *self.reference.native.modules())
        plain = int | float | torch.Tensor
        notes = [{k: v for k, v in vars(m).items() if isinstance(v, plain)} for m in modules]
        return [self.reference.exact.state_dict(), notes, optimizers]

    def take_history(self, history: list[Any]) -> None:
        values, notes, optimizers = history
        self.reference.exact.load_state_dict(values)
        modules = (*self.reference.exact.modules(), *self.reference.native.modules())
        for module, own in zip(modules, notes, strict=True):
            vars(module).update(own)
        for each, state in zip(self.update.host_optimizers.stateful(), optimizers, strict=True):
            each.load_state_dict(state)

    def _load_reference(self) -> None:
        self.reference.load(self.parallel.values | self._whole.starting_buffers())

    def step(self, number: int, occasion: str = "") -> None:
        __tracebackhide__ = True
        when = f"step {number} {occasion}".strip()
        facts = partial(self._facts, number)
        self.update.take_gradients(self._forward_and_backward(number, when))
        updated = Comparison(self._world, when, *self.update.step(), facts)
        updated.own.faults += self.parallel.ask(lambda each: each.broken_invariants())
        updated.require()
        self._note(updated)
        values, layout = self.parallel.values, self.parallel.layout
        own = updated.record.updated
        del updated  # It holds the old values, which go as the new ones come.
        for name, ranks in layout.gather(lambda name: own.pop(name, [])):
            if parts := [part for rank in ranks for part in rank]:
                values[name] = shards.assemble(parts, layout.shapes[name])
        self._load_reference()

    def _forward_and_backward(self, number: int, when: str) -> Comparison:
        __tracebackhide__ = True
        world, program, parallel, host = self._world, self._program, self.parallel, self.reference
        batch = self._drawn.pop(number, None) or self._batches.draw(number)
        # The references go first, so that a pitfall is named before it can hang the ranks.
        step, loss_noise = self._run_reference(batch, when)
        clear_gradients(parallel, number)
        with errors_explained(world, when, self._facts_of_error):
            ran = run_in_parallel(
                program, parallel, batch, step.exact, not step.ran_own_backward, bool(host.facts)
            )
        record = ran.recorder.record
        record.reduces_in = self._require_whole_pass(ran, when)
        record.gradients, faults = record_gradients(parallel)
        record.buffers, microbatches = parallel.buffers(), measures.microbatches(step.exact, record)
        if not self._runs_the_references_pass:
            record.loss_terms = world.size ** (1 if ran.is_loss_returned else 2) * microbatches
        reference, rerun = reference_of(program, parallel, host, step, record.reduces_in)
        found = Comparison(
            world,
            when,
            reference,
            record,
            partial(self._facts, number, ran),
            [*rerun, loss_noise],
            step.native,
        )
        if microbatches > 1 and not program.join:
            found.try_microbatches = partial(
                microbatch_gradients, parallel, host, batch, microbatches
            )
        own = found.own
        own.faults += [*faults, *parallel.ask(lambda each: each.broken_invariants())]
        own.batch = str(self._topology.index(world.rank))
        own.may_weigh_gradients = (
            bool(program.join) and self._whole.is_plain and not ran.is_loss_returned
        )
        if self._runs_the_references_pass and parallel.is_declared and self._whole.all_have_units:
            own.whole = (
                [] if ran.trace.of("all_to_all") else parallel.ask(lambda each: each.units())
            )
        if ran.recorder.seeds.has_other_draws:
            own.caveats.append(unreplayable("the model draws from the device's generator"))
        self._note(found)
        self._note_pass(found, ran)
        return found

    @property
    def _runs_the_references_pass(self) -> bool:
        """Whether a rank runs the same function on the same batch, with no peer to split it."""
        return not (self._topology.others or self._program.run or self._program.join)

    def _run_reference(self, batch: Batch, when: str) -> tuple[HostStep, Measure]:
        """Runs the reference's step, and also returns the noise of the loss.

        That is the largest so far, as one step's may be small by luck.
        """
        __tracebackhide__ = True
        world, parallel = self._world, self.parallel
        with as_one_process(world) if self._program.join else nullcontext():
            step = self.reference.run(batch.whole, batch.whole_seed)
        exact, native = (sum(map(number, each.losses)) for each in (step.exact, step.native))
        ours = {
            "calls": step.exact.calls,
            "units": parallel.ask(lambda each: each.units()),
            "gradients": [
                n for n, p in parameters_of(self.reference.exact).items() if p.grad is not None
            ],
            "noise": abs(exact - native),
            "batches": batch.checksums,
        }
        ranks = exchange_or_raise(world, step.problem, when, ours)
        self._batches.require_alike([rank["batches"] for rank in ranks])
        if not any(rank["gradients"] for rank in ranks):
            raise ValueError("the loss does not depend on any trainable parameter")
        for rank in ranks:
            rank["gradients"] = set(rank["gradients"])
        if not self._program.run:  # Otherwise the parallel model may be used in another way.
            raise_if(next(iter(parallel.ask(lambda each: each.foreseen_faults(ranks))), None), when)
        noise, scale = max(rank["noise"] for rank in ranks), measures.loss_scale(step.exact, exact)
        return step, Measure(Kind.LOSS, "the loss", noise, scale=scale)

    def _require_whole_pass(self, ran: ParallelPass, when: str) -> str:
        """Returns the coarsest dtype that any rank used."""
        __tracebackhide__ = True
        parallel, trace = self.parallel, ran.trace
        ours = {
            "has gradients": any(parameter.grad is not None for parameter in parallel.parameters),
            "communicates": any(call.members for call in trace),
            "served": served(trace),
            "dtype": tolerance.coarsest(
                self.reference.dtype, *parallel.ask(lambda each: each.reduces_in(trace))
            ),
        }
        fault = next(iter(parallel.ask(lambda each: each.faults_of_pass(trace))), None)
        ranks = self._world.exchange(ours | {"has fault": bool(fault)})
        if self._program.run and not any(rank["has gradients"] for rank in ranks):
            raise ValueError(
                f"{when}: `run` left no gradient on any rank. It must run the forward and the "
                "backward, as in loss(parallel, batch).backward(), and leave the step to the check."
            )
        if any(rank["has fault"] for rank in ranks):
            exchange_or_raise(self._world, fault, when)
        raise_if(crossed_collectives([rank["served"] for rank in ranks]), when)
        self._communicates = any(rank["communicates"] for rank in ranks)
        return tolerance.coarsest(*(rank["dtype"] for rank in ranks))

    def _facts(self, number: int, ran: ParallelPass | None = None) -> dict[Fact, Any]:
        facts = self.reference.facts | self.parallel.facts(number)
        is_idle = self._whole.is_plain and not (self._communicates or self._program.before_step)
        facts |= {Fact.NOTHING_SHARDED: is_idle, Fact.JOINS_BATCHES: bool(self._program.join)}
        if ran:
            facts[Fact.RETURNED_LOSS] = ran.is_loss_returned and bool(self._program.run)
            facts[Fact.GATHER] = next(
                (c.where for c in ran.trace if measures.is_users_gather(c)), ""
            )
            if not self._runs_the_references_pass:
                facts[Fact.OTHER_DRAWS] = next(iter(ran.recorder.record.draws), "")
        return facts

    def _facts_of_error(self, error: Exception) -> dict[Fact, Any]:
        found = self.parallel.ask(lambda each: each.facts_of_error(error))
        return self.reference.facts | dict(found)

    def require_parallelism(self, number: int) -> None:
        """A checkpoint may be loaded into a plain model, but its parity shows nothing."""
        __tracebackhide__ = True
        is_idle = self._whole.is_plain and not self._communicates
        if is_idle and not any(self._world.exchange(self.update.communicates)):
            found = Difference(
                Kind.NOT_PARALLEL, "the model is the reference's, so it shows nothing"
            )
            raise_if(
                found, f"step {number}", Evidence([Findings(facts={Fact.NOTHING_SHARDED: True})])
            )

    def _note(self, found: Comparison) -> None:
        self._compared |= {measure.kind for measure in found.own.measures}
        self._has_gradients |= found.own.has_gradients
        self._has_trained |= found.own.has_trained

    def _note_pass(self, found: Comparison, ran: ParallelPass) -> None:
        self._traces.append(ran.trace)
        self._losses.append(ran.loss)
        record, left_out = found.record, self.not_compared
        self._changed += ran.recorder.changed
        self._compared |= {Kind.ACTIVATION} if found.own.whole else set()
        if len(self._traces) > 1:
            return
        if not record.losses:
            left_out.append("the loss, because of `run`")
        if not found.own.whole:
            placed = [measure for measure in found.activations() if not measure.is_wrong]
            if len(placed) < len(record.activations):
                left_out.append(
                    "activations that are no part of the unsharded model's, such as partial sums"
                )
        if len(record.buffers) > sum(measure.kind == Kind.BUFFER for measure in found.own.measures):
            left_out.append("buffers that are no part of the unsharded model's")
        if any(map(is_compiled, self.parallel.subject.modules())):
            left_out.append("activations and modes inside torch.compile")
        left_out += ran.recorder.not_compared

    def finish(self) -> Parity:
        __tracebackhide__ = True
        ranks = self._world.exchange([self._has_gradients, self._has_trained])
        raise_if(could_not_fail(*map(any, zip(*ranks, strict=True))), "")
        if self.reference.refusal:
            why = f"the model refuses it, so the reference ran in {dtype_name(self.reference.wide)}"
            self.not_compared.append(f"float64, as {why}: {self.reference.refusal}")
        if self.update.hid_the_scale:
            self.not_compared.append("the gradients' scale, as before_step returns no norm")
        changed = list(
            dict.fromkeys([*self.parallel.ask(lambda each: each.changes), *self._changed])
        )
        for heading, texts in (("not compared", self.not_compared), ("changed", changed)):
            for text in texts:
                tolerance.current().remark(heading, text)
        compared = [kind.value for kind in MEASURED if kind in self._compared]
        return Parity(
            self.parallel.model, self._losses, self._traces, compared, self.not_compared, changed
        )
