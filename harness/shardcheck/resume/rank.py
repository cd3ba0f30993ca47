"""The listener of a rank. It pauses before each optimizer's step, and records what it is told to.

There the parameters and the optimizer's state are still those that a save since the last step has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardcheck.compat import patches, scalers, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.record import Record, Reference, settings_of
from shardcheck.oracle.snapshot import Part, StateKey, is_like, is_number
from shardcheck.protocol.resume import NextStep, RecordResume, RecordStep
from shardcheck.protocol.scripts import Paused
from shardcheck.protocol.whole_job import Event
from shardcheck.resume import generators
from shardcheck.resume.extra_state import ExtraState, schedules_of, wrapped_by
from shardcheck.resume.inputs import InputRecorder
from shardcheck.resume.record import StepRecord
from shardcheck.resume.saving import SaveDetector
from shardcheck.scripts.hooks import OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.recording import Recorder
from shardcheck.scripts.session import Session

_PROBED = 8
"""Elements of each of a few parameters."""


class ResumeRecorder(Recorder):
    """A resumed run is led by the first one. On as many ranks, it also takes its random state."""

    record: StepRecord

    def __init__(self, session: Session, order: RecordResume) -> None:
        super().__init__(session, order.folder, order.name, order.jitter)
        self._order, self._records, self.record = order, False, StepRecord()
        assert session.skipper
        self._skipper = session.skipper
        self._saving, self._reading = SaveDetector(self._note_save), InputRecorder(session.loaders)
        self._extra, self._optimizers = ExtraState(), dict[Optimizer, None]()
        self._kept: set[int] = set()
        """The optimizers whose state has been recorded since the last save."""
        self._device, self._scaler = torch.device("cpu"), dict[StateKey, Any]()
        self._last_states = self._start_states = generators.read(self._device)
        self._saved_states: list[dict[str, Any]] = []
        self._first_states: dict[str, Any] = {}
        patches.wrap(Reason.RECORD, torch.amp.GradScaler, "scale", self._note_scale)

    def _note_save(self) -> None:
        self._saved_states.append(generators.read(self._device))
        self._extra.forget_calls()

    def _note_scale(
        self, original: Callable[..., Any], scaler: Any, *args: Any, **more: Any
    ) -> Any:
        if scaler.is_enabled() and not self._scaler:
            good_steps = StateKey(Part.SCALER, "the scaler's count of good steps")
            self._scaler = {StateKey(Part.SCALER, "the loss scale"): scaler.get_scale()}
            self._scaler[good_steps] = scalers.good_steps(scaler)
        return original(scaler, *args, **more)

    def began(self, step: Step) -> None:
        self.step, self.record, self._records = step, StepRecord(), False
        self._buffers, self._has_new_model = dict[str, torch.Tensor](), False
        name = self._order.follows[step.number - 1 : step.number]
        ranks = self.store.load(name[0]) if name else {}
        self._counterpart = ranks.get(self.spec.rank) if len(ranks) == self.spec.size else None
        leaders = [self._counterpart] if self._counterpart else list(ranks.values())
        self.leader = Reference(leaders or [Record()])

    def found(self, params: list[LocalParameter]) -> None:
        record, self._has_new_model = self.record, True
        if params and not record.generators:
            first = params[0]
            self._device = (first.tensor if first.working is None else first.working).device
            record.generators = self._start_states = generators.read(self._device)
            record.drawn_before = generators.differing(self._last_states, record.generators)
            self._first_states = self._first_states or record.generators
            for states in (self._last_states, *self._saved_states):
                # A new run comes to the first step's state by its seed, with nothing restored.
                for name in generators.differing(self._first_states, states):
                    record.at_the_save.setdefault(name, set()).add(generators.digest(states[name]))
            if self._counterpart:
                self._start_states = self._counterpart.generators
                generators.write(self._device, self._start_states)

    def entered(self, module: nn.Module, name: str, args: Any) -> None:
        if self._has_new_model and not tensors.in_backward():  # DDP has broadcast its buffers now.
            new = {n: b.clone() for n, b in self.step.buffers() if n not in self._buffers}
            self._buffers, self._has_new_model = self._buffers | new, False
        if not any(module in model.names for model in self.step.models):
            self._extra.before_call(module)

    def ran_aside(self, module: nn.Module) -> None:
        if not self._skipper.hooks.is_skipping:
            self._extra.before_call(module)

    def read(self, stream: str, data: torch.Tensor) -> None:
        self._reading.take(stream, data)

    def before(self, update: OptimizerStep) -> None:
        holders, is_first = _state_holders(update.optimizer), not self.step.stepped
        self._optimizers |= dict.fromkeys(holders)
        if is_first:
            self._pause(update, holders)
        if is_first and (self._records or self.step.number == 1):
            self._keep_copies()
        if self._records:
            self.keep_start([p for p in self.step.params() if p.name not in self.record.start])
            if update.ordinal not in self._kept:
                self._kept.add(update.ordinal)
                self._keep_state(update, holders)
            super().before(update)

    def _pause(self, update: OptimizerStep, holders: list[Optimizer]) -> None:
        record, states = self.record, generators.read(self._device)
        record.drawn_inside = generators.differing(self._start_states, states)
        record.last_draws = list(map(generators.digest, states.values()))
        record.values, self._scaler = self._scaler, {}
        record.values |= {StateKey(Part.BUFFER, n): b for n, b in self._buffers.items()}
        trained = [param for param in update.params if param.tensor.grad is not None]
        next_step = NextStep(
            self._saving.finish(),
            self._reading.batch(has_drawn=bool(record.drawn_before)),
            next(iter(settings_of(update.optimizer).values()), {}).get("lr"),
            _probes(trained),
            sum(shards.local(param.tensor).numel() for param in trained),
            any(each.state for each in holders),
            self.step.number,
            update.ordinal,
            self._skipper.events.counts().get(Event.EPOCH_END, 0),
            self._saving.has_renamed(),
        )
        if isinstance(order := self.reporter.pause(Paused(next_step)), RecordStep):
            self._records, self._kept = True, set() if order.follows_a_save else self._kept
            self._skipper.ballots.check_next(1)
        if self._order.cuts_at and self.step.number == 1:
            self._saving.cut(self._order.cuts_at, self._order.cuts_weights)

    def _keep_copies(self) -> None:
        found = self._extra.find(self.step, self._optimizers)
        for holder, named in found.items() if self._records else ():
            self.record.copies[holder] = {
                StateKey(Part.COPY, name, str(holder)): (each.shape, self.stored(_part(each)))
                for name, each in named.items()
            }
        self.record.changed_copies = self._extra.changed

    def _keep_state(self, update: OptimizerStep, holders: list[Optimizer]) -> None:
        record, owners = self.record, (*holders, update.optimizer)
        stepped = {
            each for one in holders for group in one.param_groups for each in group["params"]
        }
        for param in update.params:
            states = (getattr(each, "state", {}).get(param.tensor, {}) for each in owners)
            state = {key: value for own in states for key, value in own.items()}
            if param.tensor in stepped and not state:
                record.stateless.add(param.name)
            for name, value in state.items():
                key = StateKey(Part.OPTIMIZER, param.name, str(name))
                if is_like(value, param.tensor) and name != "step":
                    record.state[key] = param.shape, self.stored(param.piece().of(value))
                elif isinstance(value, torch.Tensor) and value.ndim:
                    record.values[key] = shards.local(value).clone()
                elif is_number(value):
                    record.values[key] = float(
                        shards.local(value) if torch.is_tensor(value) else value
                    )
        schedules, counters = schedules_of(owners)
        record.schedules += schedules
        record.values |= counters

    def after(self, update: OptimizerStep) -> None:
        self._last_states, self._saved_states = generators.read(self._device), []
        self._extra.forget_calls()
        if self._records:
            super().after(update)
            caches = self.record.caches = self.step.unsaved_buffers()
            self.record.buffers = {n: b.clone() for n, b in self.step.buffers() if n in caches}
            self.save()  # Now, as the script may end or be stopped at any time.


def _state_holders(optimizer: Optimizer) -> list[Optimizer]:
    """A wrapper, such as ZeRO's or a list of optimizers, has those with the state inside."""
    inner = [each for each in wrapped_by(optimizer, Optimizer) if each is not optimizer]
    return [holder for each in inner for holder in _state_holders(each)] or [optimizer]


def _part(tensor: torch.Tensor) -> shards.LocalShard:
    is_partial = any(each.is_partial() for each in getattr(tensor, "placements", ()))
    return shards.local_shard(shards.local(tensor) if is_partial else tensor)


def _probes(trained: list[LocalParameter]) -> list[str]:
    """A file may have them in another precision."""
    parts = [shards.local(param.tensor).reshape(-1) for param in (*trained[:2], *trained[-2:])]
    starts = (part[:_PROBED].cpu() for part in parts if len(part) > 1)
    kept = (
        start.to(dtype)
        for start in starts
        if start.unique().numel() > 1
        for dtype in {start.dtype, torch.bfloat16, torch.half}
    )
    return [each.view(torch.uint8).numpy().tobytes().hex() for each in kept if each.nbytes >= 8]
