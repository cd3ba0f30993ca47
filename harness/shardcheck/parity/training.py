"""Training steps of the parallel model, each judged against the reference from the same start."""

import math
from contextlib import nullcontext
from functools import partial
from operator import methodcaller

import torch

from shardcheck.oracle import tolerance
from shardcheck.oracle.activations import Activations
from shardcheck.oracle.batches import Batch, Batches
from shardcheck.oracle.compare import ParityError, buffers_of, distance, dtype_name, rounding
from shardcheck.oracle.copies import ModelCopies
from shardcheck.oracle.reference import Reference, ReferenceStep
from shardcheck.oracle.sharing import exchange_or_raise, raise_if
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.fsdp2.wrapping import default_shard
from shardcheck.parallelisms.pipeline import stages_in
from shardcheck.parity.explaining import with_hints
from shardcheck.parity.imitation import WholeModel, all_modules
from shardcheck.parity.judge import Judge, References
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.parallel_pass import (
    Observed,
    ParallelPass,
    clear_gradients,
    comparable_modules,
)
from shardcheck.parity.program import Program
from shardcheck.parity.update import Update
from shardcheck.protocol.wording import first_line
from shardcheck.world import Trace, World, as_one_process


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
        shard = program.shard or default_shard(
            world, topology, copies, first.own, program.loss, bool(program.join)
        )
        self.parallel = ParallelModel(world, topology, copies, shard, seed, bool(program.run))
        if stages_in(self.parallel.parallel) and not program.run:
            raise ValueError("shard() returned a pipeline, so pass `run`, which steps its schedule")
        self._mirrors = not (topology.others or program.run or program.join)
        self._pass = ParallelPass(program, self.parallel, self._mirrors)
        self._follow_parallel_model()
        # A check of FSDP2 with no mesh has always shown the host's copy the real groups.
        is_alone = program.mesh is not None or not self._has_whole_units
        self.update = Update(world, program, self.parallel, self.reference.exact, is_alone)
        is_plain = self._shared.is_plain and program.must_be_parallel
        self._judge = Judge(program, self.parallel, self.update, is_plain, self._has_whole_units)
        self._hints: list[str] = []
        self.losses: list[float] = []
        self.traces: list[Trace] = []
        self.not_compared: list[str] = []

    def _follow_parallel_model(self) -> None:
        """Make the reference, frozen and cast as the parallel model is now."""
        parallel = self.parallel
        units = dict(parallel.ask(lambda each: each.units().items()))
        shared = WholeModel(parallel)
        self._has_whole_units = self._mirrors and parallel.is_declared and shared.all_have_units
        self._pass.watched = units if self._has_whole_units else comparable_modules(parallel)
        watched = list(units) if self._has_whole_units else all_modules(self._copies)
        made = shared.imitation(watched, records_masks=not self._mirrors)
        self.reference, self._shared = Reference(self._copies, made, self._program.loss), shared
        self._load_reference()

    def carry_on_from(self, earlier: "Training") -> None:
        """After a load. The reference and its optimizer are those that have run all along."""
        layout = self.parallel.layout
        self.parallel.values = layout.assemble(partial(layout.own, read=torch.detach))
        self._follow_parallel_model()
        self.reference.carry_on_from(earlier.reference)
        self.update.host = earlier.update.host
        self.update.host_optimizers = earlier.update.host_optimizers
        self._load_reference()

    def _load_reference(self) -> None:
        self.reference.load(self.parallel.values | self._shared.starting_buffers())

    def step(self, number: int, occasion: str = "") -> None:
        __tracebackhide__ = True
        parallel, when = self.parallel, f"step {number} {occasion}".strip()
        batch = self._drawn.pop(number, None) or self._batches.draw(number)
        # The references go first, so that a pitfall is named before it can hang the ranks.
        step, agreed = self._run_reference(batch, when)
        clear_gradients(parallel, number)
        observed = self._run_parallel(batch, step, when)
        dtype = self._require_whole_pass(observed, when)
        hints = [*self._hints, *observed.hints, *parallel.ask(lambda each: each.hints(number))]
        activations = self._judge.step(
            when, self.reference, batch, step, observed, dtype, agreed, hints
        )
        if len(self.traces) == 1:
            self._note_what_is_not_compared(activations)
        self._load_reference()

    def _run_reference(self, batch: Batch, when: str) -> tuple[ReferenceStep, References]:
        __tracebackhide__ = True
        world, parallel = self._world, self.parallel
        with as_one_process(world) if self._program.join else nullcontext():
            step = self.reference.run(batch.whole, batch.whole_seed)
        self._hints += step.hints
        ours = {
            "calls": step.exact.calls,
            "units": parallel.ask(lambda each: each.units()),
            "gradients": step.exact.gradients,
            "noise": distance(step.exact.loss, step.native.loss),
            "batches": batch.checksums,
        }
        ranks = exchange_or_raise(world, step.problem, when, ours)
        self._batches.require_alike([rank["batches"] for rank in ranks])
        order = list(dict.fromkeys(name for rank in ranks for name in rank["gradients"]))
        if not order:
            raise ValueError("the loss does not depend on any trainable parameter")
        for rank in ranks:
            rank["gradients"] = set(rank["gradients"])
        if not self._program.run:  # Otherwise the parallel model may be used in another way.
            raise_if(next(iter(parallel.ask(lambda each: each.foreseen_faults(ranks))), None), when)
        return step, References(max(rank["noise"] for rank in ranks), order)

    def _run_parallel(self, batch: Batch, step: ReferenceStep, when: str) -> Observed:
        __tracebackhide__ = True
        try:
            observed = self._pass(batch, step, self.reference.dtype, bool(self._hints))
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            causes = self.parallel.ask(methodcaller("causes_of", error))
            if not (causes or self._hints):
                raise
            raised = first_line(str(error))
            if not isinstance(error, ParityError):
                raised = f"torch raised {type(error).__name__}: {raised}"
            text = with_hints(self._hints, "\n".join([*causes, raised]))
            raise ParityError(f"{when}, rank {self._world.rank}: {text}") from error
        self.traces.append(observed.trace)
        self.losses.append(math.nan if observed.loss is None else float(observed.loss))
        return observed

    def _require_whole_pass(self, observed: Observed, when: str) -> torch.dtype:
        """Returns the coarsest dtype that any rank used."""
        __tracebackhide__ = True
        parallel, trace = self.parallel, observed.trace
        dtypes = [self.reference.dtype, *parallel.ask(lambda each: each.reduces_in(trace))]
        ours = [
            any(parameter.grad is not None for parameter in parallel.parameters),
            next(iter(parallel.ask(lambda each: each.faults_of_pass(trace))), None),
            dtype_name(max(dtypes, key=rounding)),
        ]
        have_gradients, faults, names = zip(*self._world.exchange(ours), strict=True)
        if self._program.run and not any(have_gradients):
            raise ValueError(
                f"{when}: `run` left no gradient on any rank. It must run the forward and the "
                "backward, as in loss(parallel, batch).backward(), and leave the step to the check."
            )
        for rank, fault in enumerate(faults):
            raise_if(fault, f"{when}, rank {rank}")
        return max((getattr(torch, name) for name in names), key=rounding)

    def _note_what_is_not_compared(self, activations: Activations) -> None:
        if self._program.run or self._program.join:
            cause = "run" if self._program.run else "global_batch"
            self.leave_out(f"the loss, because of `{cause}`")
        if activations.unplaced:
            self.leave_out(
                "activations that are no part of the unsharded model's, such as partial sums"
            )
        exact = buffers_of(self.reference.exact)
        if any(b.shape != exact.get(name, b).shape for name, b in self.parallel.buffers().items()):
            self.leave_out("buffers that are split")
        if not self._pass.watched:
            self.leave_out("activations inside torch.compile")
        if self.reference.left_out_dropout or self._copies.left_out_dropout:
            self.leave_out("dropout inside attention or recurrent kernels, which was switched off")

    def leave_out(self, what: str) -> None:
        for listed in (self.not_compared, tolerance.current().not_compared):
            listed += [what] * (what not in listed)
