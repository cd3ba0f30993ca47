"""The listener of a rank. It pauses before each optimizer's step, and records what it is told to.

There the parameters and the optimizer's state are still those that a save since the last step has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardcheck.compare.store import Store
from shardcheck.compat import patches, scalers, tensors
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.record import settings_of
from shardcheck.oracle.snapshot import is_like, is_number
from shardcheck.oracle.tolerance import coarsest
from shardcheck.protocol.messages import RankSpec, Report
from shardcheck.protocol.resume import Paused, Proceed
from shardcheck.resume import generators
from shardcheck.resume.extra_state import ExtraState
from shardcheck.resume.inputs import InputRecorder
from shardcheck.resume.record import StepRecord, Tensors
from shardcheck.resume.saving import SaveDetector
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.reporter import Reporter

_PROBED = 8
"""Elements of each of a few parameters."""


class ResumeRecorder(Listener):
    """Records a rank's steps. If it `follows` a run, it then takes that run's random state."""

    def __init__(
        self,
        spec: RankSpec,
        reporter: Reporter,
        folder: str,
        name: str,
        follows: list[str] | None = None,
        cuts: tuple[int, bool] | None = None,
    ) -> None:
        """It `cuts` the next save at so many bytes, and that may be one of the weights alone."""
        self._rank, self._reporter, self._store = spec.rank, reporter, Store(folder)
        self._name, self._follows, self._cuts = name, follows or [], cuts
        self._saving, self._reading, self._others = SaveDetector(), InputRecorder(), ExtraState()
        self._step, self._record, self._order = Step(0), StepRecord(), Proceed()
        self._optimizers: dict[Optimizer, None] = {}
        self._device, self._scaler = torch.device("cpu"), dict[str, Any]()
        self._last_states = self._start_states = generators.read(self._device)
        patches.wrap(Reason.RECORD, torch.amp.GradScaler, "scale", self._note_scale)

    def _note_scale(
        self, original: Callable[..., Any], scaler: Any, *args: Any, **more: Any
    ) -> Any:
        if scaler.is_enabled() and not self._scaler:
            self._scaler = {"the loss scale": scaler.get_scale()}
            self._scaler["the scaler's count of good steps"] = scalers.good_steps(scaler)
        return original(scaler, *args, **more)

    def began(self, step: Step) -> None:
        self._step, self._record, self._order = step, StepRecord(), Proceed()
        self._buffers: dict[str, torch.Tensor] | None = None

    def found(self, params: list[LocalParameter]) -> None:
        record, number = self._record, self._step.number
        if params and not record.generators:
            self._device = (
                params[0].tensor if params[0].working is None else params[0].working
            ).device
            record.generators = self._start_states = generators.read(self._device)
            record.drawn = generators.differing(self._last_states, record.generators)
            if number <= len(self._follows):
                theirs = self._store.load(self._follows[number - 1]).get(self._rank)
                self._start_states = theirs.generators if theirs else record.generators
                generators.write(self._device, self._start_states)

    def entered(self, module: nn.Module, name: str, args: Any) -> None:
        if self._buffers is None and not tensors.in_backward():  # By now DDP has broadcast them.
            self._buffers = {name: each.clone() for name, each in self._step.buffers()}

    def returned(self, module: nn.Module, name: str, output: Any) -> None:
        self._record.dtype = coarsest(self._record.dtype, *(t.dtype for t in tensors_in(output)))

    def read(self, stream: str, data: torch.Tensor) -> None:
        self._reading.take(stream, data)

    def before(self, update: OptimizerStep) -> None:
        keepers, is_first = _keepers(update.optimizer), not self._step.stepped
        self._optimizers |= dict.fromkeys(keepers)
        if is_first:
            self._pause(update, keepers)
        try:
            self._keep(update, keepers, is_first)
        except OSError as error:
            self._reporter.refuse(self._store.explain(error))

    def _pause(self, update: OptimizerStep, keepers: list[Optimizer]) -> None:
        record, states = self._record, generators.read(self._device)
        inside = generators.differing(self._start_states, states)
        record.draws_before = bool(record.drawn)
        batch = self._reading.batch(has_drawn=record.draws_before)
        record.drawn |= inside
        record.draws_inside, record.loss_scale, self._scaler = bool(inside), self._scaler, {}
        record.last_draws = str(list(map(generators.digest, states.values())))
        trained = [param for param in update.params if param.tensor.grad is not None]
        rate = next(iter(settings_of(update.optimizer).values()), {}).get("lr")
        elements = sum(shards.local(param.tensor).numel() for param in trained)
        paused = Paused(
            self._step.number,
            self._saving.finish(),
            batch,
            rate,
            _probes(trained),
            elements,
            any(each.state for each in keepers),
        )
        order = self._reporter.ask(paused)
        if not isinstance(order, Proceed) or order.stops:
            return self._reporter.abort(Report("passed"))
        self._order = order
        if self._cuts and self._step.number == 1:
            self._saving.cuts_at = self._cuts[0]
            self._saving.cuts_on |= {"weights"} if self._cuts[1] else set()

    def _keep(self, update: OptimizerStep, keepers: list[Optimizer], is_first: bool) -> None:
        record, order = self._record, self._order
        if is_first and (order.records_step or self._step.number == 1):
            others = self._others.find(self._step, self._optimizers)
            for title, named in others.items() if order.records_step else ():
                record.others[title] = {n: self._kept(t.shape, _part(t)) for n, t in named.items()}
            record.updated_others = self._others.updated
        if order.records_state:
            self._keep_state(update, keepers)
        if order.records_step:
            settings = settings_of(update.optimizer)
            for param in update.params:
                record.settings[param.name] = settings[param.tensor]
                if (gradient := shards.settled_gradient(param.tensor)) is not None:
                    self._add(record.gradients, param.name, param, gradient)
            record.dtype = coarsest(
                record.dtype, *self._step.dtypes, *(h.tensor.dtype for h in update.params)
            )

    def _keep_state(self, update: OptimizerStep, keepers: list[Optimizer]) -> None:
        record = self._record
        for param in self._step.params():
            if (what := f"the parameter {param.name}") not in record.state:
                self._add(record.state, what, param, param.tensor)
        for name, buffer in (self._buffers or {}).items():
            record.values[f"the buffer {name}"] = buffer
        stepped = {
            each for one in keepers for group in one.param_groups for each in group["params"]
        }
        for param in update.params:
            holders = (*keepers, update.optimizer)
            state = {
                k: v
                for each in holders
                for k, v in getattr(each, "state", {}).get(param.tensor, {}).items()
            }
            if param.tensor in stepped and not state:
                record.stateless.add(param.name)
            for key, value in state.items():
                what = f"the optimizer's {key} of {param.name}"
                if is_like(value, param.tensor) and key != "step":
                    self._add(record.state, what, param, value)
                elif is_number(value):
                    record.values[what] = float(
                        shards.local(value) if torch.is_tensor(value) else value
                    )
                elif isinstance(value, torch.Tensor):
                    record.values[what] = shards.local(value).clone()

    def _add(self, kept: Tensors, what: str, param: LocalParameter, tensor: torch.Tensor) -> None:
        kept[what] = self._kept(param.shape, param.piece().of(tensor))

    def _kept(self, shape: torch.Size, part: shards.LocalShard) -> Any:
        return shape, part | {"values": self._store.keep(part["values"])}

    def after(self, update: OptimizerStep) -> None:
        for param in update.params if self._order.records_step else ():
            self._add(self._record.updated, param.name, param, param.tensor)
        self._last_states = generators.read(self._device)
        if self._order.records_step:  # Now, as the script may end or be stopped at any time.
            self._store.save(f"{self._name}{self._step.number}-{self._rank}", self._record)


def _keepers(optimizer: Optimizer) -> list[Optimizer]:
    """Those with the state. A wrapper, such as ZeRO's or a list of optimizers, has them inside."""
    params = (
        value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values()
    )
    inner = [each for values in params for each in values if isinstance(each, Optimizer)]
    inner = [each for each in inner if each is not optimizer]
    return [keeper for each in inner for keeper in _keepers(each)] or [optimizer]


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


listener = ResumeRecorder
