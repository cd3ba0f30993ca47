"""Fills a record of each of a script's steps, on its ranks and on its reference alike."""

import shutil
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compare.capacity import shortage
from shardcheck.compare.data import DataHooks
from shardcheck.compare.data_capture import DataCapture
from shardcheck.compare.record import CompareRecord
from shardcheck.compat import patches, scalers, tensors, torch_state
from shardcheck.compat.patches import Reason, stand_in
from shardcheck.integrations import INTEGRATIONS
from shardcheck.oracle import measures, shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.masks import MaskAssembly
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.recorder import StepRecorder, number
from shardcheck.protocol.compare import RecordComparison
from shardcheck.protocol.journal import Call
from shardcheck.protocol.wording import dimensions_named
from shardcheck.scripts.hooks import OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.recording import Recorder
from shardcheck.scripts.session import Session
from shardcheck.watch.rank import facts_of
from shardcheck.world.journal import caller

_MOST_SKIPS = 50
_MIXING = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
_LATER_ELEMENTS = 400_000_000
"""The later steps that are recorded have at most so many parameters together."""


class CompareRecorder(Recorder):
    """A step's draws count from the last optimizer's step, since no hook may see its forward."""

    sources: DataHooks
    record: CompareRecord

    def __init__(self, session: Session, order: RecordComparison) -> None:
        super().__init__(
            session, order.folder, order.name, order.replay.jitter if order.replay else 0
        )
        self.recorder, self.record = StepRecorder(), CompareRecord()
        self._device_type = session.devices.type
        self.skips: list[bool] = []
        """For each call of a scaler's `step`, whether it skipped the optimizer's."""
        self.recorder.install()
        for integration in INTEGRATIONS:
            integration.report_clipping(self.recorder.clipped)
        kind = torch.Generator
        patches.replace(
            Reason.RANDOM, torch, "Generator", stand_in(kind, lambda device="cpu": kind())
        )
        patches.wrap(Reason.RECORD, torch.amp.GradScaler, "step", self._scaled_step)
        patches.convert(Reason.COMPILE, torch, "compile", fullgraph=self._allow_breaks)

    def _prepare(self, number: int, masks: list[Any] | None = None) -> None:
        self.next = CompareRecord(masks=masks or [], dtype=self.recorder.record.dtype)
        self.recorder.begin(self.next, self.masks_for(number))

    def masks_for(self, number: int) -> MaskAssembly | None:
        return None

    def _allow_breaks(self, fullgraph: bool) -> bool:
        if fullgraph:
            self.reporter.changed("torch.compile could break its graph, for dropout's masks")
        return False

    def _scaled_step(
        self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **options: Any
    ) -> Any:
        """A fused optimizer would be given scaled gradients, and skip the step by itself."""
        if not scaler.is_enabled():
            self.skips.append(self.must_skip(False))
        else:
            self.skips.append(scalers.unscale(scaler, optimizer, self.must_skip))
        if not self.skips[-1]:
            return original(scaler, optimizer, *args, **options)
        if len(self.skips) >= _MOST_SKIPS and all(self.skips[-_MOST_SKIPS:]):
            self.reporter.refuse(
                f"the scaler skipped {_MOST_SKIPS} steps in a row, as gradients were not finite"
            )
        self.reporter.note("steps that GradScaler skipped")
        if (last := self.record) is self.recorder.record:
            self._prepare(self.step.number)
            self.record = self.next
            self.record.shapes, self.record.start = last.shapes, last.start
        return None

    def must_skip(self, overflows: bool) -> bool:
        return overflows

    def has_room(self) -> bool:
        """Whether there is room on disk to record a step after the first ones."""
        return True

    def skipped(self, number: int) -> None:
        """What this step draws belongs to no record."""
        self.recorder.begin(CompareRecord(dtype=self.recorder.record.dtype), None)

    def began(self, step: Step) -> None:
        if self.recorder.record is not self.next:
            self._prepare(step.number)
        elif self.record is self.recorder.record:  # What came before was only a trial.
            self._prepare(step.number, self.record.masks)
        if torch_state.turn_tf32_off():
            self.reporter.changed("TF32 was off, as it would hide errors of 0.1%")
        self.step, self.record = step, self.next

    def found(self, params: list[LocalParameter]) -> None:
        self.keep_start(params)

    def read(self, stream: str, data: torch.Tensor) -> None:
        self.record.inputs.setdefault(stream, []).append(shards.local(data).clone())

    def entered(self, module: nn.Module, name: str, args: Any) -> Any:
        is_outermost = self.recorder.running is None and not tensors.in_backward()
        for tensor in islice(tensors_in(args), is_outermost):
            self.recorder.seeds.look_at(tensor.device, has_drawn=True)
        if is_outermost and name not in self.record.types:  # By now DDP has broadcast them.
            known = self.record.start_buffers
            self.start_buffers({n: each for n, each in self.step.buffers() if n not in known})
        given = self.sources.enter(args, name) if is_outermost else args
        self.sources.module_input = next(tensors_in(given), None)
        self.recorder.entered(name, module, given, {})
        return None if given is args else given

    def start_buffers(self, buffers: dict[str, torch.Tensor]) -> None:
        self.record.start_buffers |= {name: buffer.clone() for name, buffer in buffers.items()}

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        disturbed = super().returned(module, name, output)
        if not self.record.has_autocast and torch.is_autocast_enabled(self._device_type):
            own = module.parameters(recurse=False)
            self.record.has_autocast = any(each.dtype == torch.float32 for each in own)
        self.recorder.returned(name, module, (), output if disturbed is None else disturbed)
        if self.recorder.running is None and not tensors.in_backward():
            self.sources.module_input = None
            for tensor in islice(tensors_in(output), 1):
                self.recorder.seeds.look_at(tensor.device)
        return disturbed

    def before(self, update: OptimizerStep) -> None:
        record = self.record
        losses = map(number, record.losses)  # Now, as a DTensor's ranks must all ask.
        record.losses = [torch.tensor(loss, dtype=torch.float64, device="cpu") for loss in losses]
        record.loss_terms = self.spec.size**2 * len(record.losses)
        super().before(update)

    def after(self, update: OptimizerStep) -> None:
        super().after(update)
        if self.record is self.recorder.record:
            self.record.buffers = {name: buffer.clone() for name, buffer in self.step.buffers()}
            self._prepare(self.step.number + 1)

    def ended(self) -> None:
        record = self.record
        record.faults = list(measures.recomputation(record, self.spec.rank))
        if self.recorder.seeds.has_other_draws:
            text = "randomness that cannot be replayed: the model draws from the device's generator"
            record.caveats.append(Difference(Kind.UNREPLAYABLE, text, is_fault=False))
        record.computed, record.recomputed, record.draws = {}, [], {}
        for text in self.recorder.not_compared:
            self.reporter.note(text)
        for text in self.recorder.changed:
            self.reporter.changed(text)
        self.save()


class RankRecorder(CompareRecorder):
    """The script runs as it is written. Nothing of its own is overwritten."""

    def __init__(self, session: Session, order: RecordComparison) -> None:
        super().__init__(session, order)
        self._steps, self._room = session.request.steps or 0, 0
        self.store.save(f"seed-{self.spec.rank}", torch.initial_seed())
        self.sources = self._capturing = DataCapture(self.recorder, session, self.store)
        self._prepare(1)

    def found(self, params: list[LocalParameter]) -> None:
        elements = sum(each.shape.numel() for each in self.step.params())
        free = shutil.disk_usage(self.store.folder).free
        if self.step.number == 1:
            if why := shortage(elements, self._steps, free):
                self.reporter.refuse(why)
            self._room = _LATER_ELEMENTS // max(elements, 1)
        super().found(params)

    def has_room(self) -> bool:
        """This goes by the model's size, on which all ranks agree, and not by the free space."""
        self._room -= 1
        return self._room >= 0

    def began(self, step: Step) -> None:
        self._capturing.keep_recent()
        super().began(step)

    def communicated(self, call: Call) -> None:
        """Notes a collective by which one rank's loss may depend on the others' samples."""
        is_forward = self.record is self.recorder.record and not self.record.losses
        if is_forward and not call.unit and call.op in _MIXING and not tensors.in_backward():
            self.record.facts.setdefault(Fact.SHARED_BEFORE_BACKWARD, call.op)

    def skipped(self, number: int) -> None:
        self._capturing.pass_over(number)
        super().skipped(number)

    def after(self, update: OptimizerStep) -> None:
        self.record.lines[Kind.UPDATE] = caller()
        super().after(update)
        if self.step.number >= self._steps:
            self._capturing.pass_over(self.step.number)
        is_torchs = type(update.optimizer).__module__.startswith("torch.")
        has_dtensors = any(isinstance(tensor, DTensor) for tensor in update.groups)
        if update.communicated and not (is_torchs or has_dtensors):
            text = "the optimizer communicates, and may not step with the mean of the gradients"
            self.record.caveats.append(Difference(Kind.REDUCED_IN_THE_STEP, text, is_fault=False))

    def ended(self) -> None:
        step, facts = self.step, self.record.facts
        facts |= measures.facts_of(self.record) | facts_of(step) | dict(self._mesh_facts())
        facts[Fact.GATHER], self.record.seed = (
            step.gather and step.gather.where,
            torch.initial_seed(),
        )
        facts[Fact.LINES] = self.record.lines
        self.record.has_wrapper = any(model.data_parallel for model in step.models)
        super().ended()
        self.closed()

    def closed(self) -> None:
        name = "data" if self.step.number <= self._steps else "later-data"
        self.store.save(f"{name}-{self.spec.rank}", (self._capturing.taken, self.skips))

    def _mesh_facts(self) -> Iterator[tuple[Fact, dict[str, int]]]:
        sizes, place = {"the number of ranks": self.spec.size}, {}
        params = (each.tensor for each in self.step.params())
        for mesh in {t.device_mesh for t in params if isinstance(t, DTensor)}:
            dimensions = mesh.mesh_dim_names or (), mesh.shape, mesh.get_coordinate() or ()
            for name, size, at in zip(*dimensions, strict=False):
                sizes[f"the size of {dimensions_named([name])}"], place[name] = size, at
        yield from ((Fact.SIZES, sizes), (Fact.PLACE, place))
