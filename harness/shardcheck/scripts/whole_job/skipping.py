"""Decides at each outermost forward whether it runs, and says how far the job has come."""

import gc
import os
import sys
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardcheck.compat import patches, pipelining, tensors
from shardcheck.compat.modules import is_compiled
from shardcheck.compat.patches import Reason
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import RankSpec
from shardcheck.protocol.whole_job import Event, Reached, WholeJob
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step, TrainingHooks
from shardcheck.scripts.loaders import Batch, LoaderTap
from shardcheck.scripts.reporter import Reporter
from shardcheck.scripts.whole_job.ballots import Ballots, Decision
from shardcheck.scripts.whole_job.events import Events, call_site
from shardcheck.scripts.whole_job.idling import Idling
from shardcheck.scripts.whole_job.outputs import StandInOutputs, shapes_of

_AFTER_AN_EVENT, _TIMES_NEW = 2, 2
"""Two steps run in full after an event, the first two times that a line causes it."""
_FIRST_SAMPLE, _SAMPLE_LENGTH = 8, 3
"""Three steps also run from step 8, 32, 128 and so on, for what changes with no sign."""
_QUICK_STEP = 0.25
"""Steps that take more seconds than this are not sampled."""
_MOST_LATE, _MOST_AWAITED = 3, 128
_EVALUATION_SECONDS, _GRACE, _PROGRESS_SECONDS = 2.0, 10.0, 1.0
_Run = Callable[..., Any]


class Skipper(Listener):
    """Decides for each outermost forward whether it runs or is skipped.

    It wraps `Module.__call__`, but only while no module is running.
    """

    hooks: TrainingHooks

    def __init__(
        self,
        job: WholeJob,
        spec: RankSpec,
        reporter: Reporter,
        loaders: LoaderTap,
        stop: Callable[[], object],
    ) -> None:
        self._job, self._reporter, self._loaders, self._stop = job, reporter, loaders, stop
        self.ballots = Ballots(job.ballots, len(spec.running or range(spec.size)))
        self.events = Events(loaders, lambda: self._last_step, self._on_event)
        self.idling = Idling(self.stepped_idly)
        self.subscribers: list[Callable[[Event], object]] = []
        self.is_checked = True
        """Whether this step is one of the first, or follows something new, on all ranks."""
        self.reached = Reached()
        self._outputs = defaultdict[Hashable, StandInOutputs](StandInOutputs)
        self._parameters: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        self._thread, self._patch = (os.getpid(), threading.get_ident()), ExitStack()
        self._is_armed = self._is_running = self._is_inside = False
        self._last_step = self._forwards = self._late = self._collectives = 0
        self._checked: set[torch.Tensor] = set()
        self._awaited = Counter[int]()
        self._deadline, self._evaluated, self._told = float("inf"), 0.0, 0.0
        self._quiet: set[Hashable] = set()
        self._previous: Hashable = None
        """The last forward of this step. A known one is new in another place of the step."""
        self._endings: set[Hashable] = set()
        """The last forwards of the steps that ran in full."""
        self._indices, self._began, self._quickest = 0, 0.0, float("inf")
        if job.checks_saves and not spec.rank:
            loaders.subscribers.append(self._note_indices)
        pipelining.around_schedules(self._call)

    def _note_indices(self, batch: Batch) -> None:
        if batch.indices:
            self._indices = zlib.crc32(repr(batch.indices).encode(), self._indices)

    def _arm(self) -> None:
        self._patch = patches.wrap(Reason.SKIPPING, nn.Module, "__call__", self._call)

    def _on_event(self, event: Event, times: int) -> None:
        for subscriber in self.subscribers:
            subscriber(event)
        is_due = event is Event.LAST_BATCH or (event is Event.SAVE and self._job.checks_saves)
        if self._last_step and (is_due or times <= _TIMES_NEW):
            self.ballots.check_next(_AFTER_AN_EVENT)

    def _call(self, run: _Run, owner: Any, /, *args: Any, **options: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or self._is_inside
            or not self._is_armed
            or (os.getpid(), threading.get_ident()) != self._thread
            or self._loaders.is_fetching
            or tensors.in_backward()
            or not (parameters := self._parameters_of(owner))
        ):
            return run(owner, *args, **options)
        learners = sum(each.requires_grad for each in parameters)
        trains = bool(learners) and torch.is_grad_enabled()
        given = list(tensors_in((args, options)))
        place = id(owner), call_site(), _state_of(owner)
        kind = *place, trains and (learners, self._previous), *map(_kind, given)
        self._previous = place if trains else self._previous
        outputs, shapes = self._outputs[kind], shapes_of(given)
        plan = outputs.plan(shapes)
        if trains:
            is_new = plan is None and outputs.is_new(shapes)
            skips = self._skips(
                Decision.CHECK if is_new else Decision.RUN if plan is None else None
            )
        else:
            skips = self._skips_aside(owner, kind, outputs.is_whole and plan is not None)
        if skips and plan is not None:
            output, losses = outputs.make(plan)
            pipelining.losses_in(owner, options).extend(losses)
            return output
        return self._run(run, owner, args, options, kind, shapes)

    def _run(self, run: _Run, owner: Any, args: Any, options: Any, kind: Any, shapes: Any) -> Any:
        self._patch.close()
        self._is_inside, began, collectives = True, time.monotonic(), self._collectives
        known = len(pipelining.losses_in(owner, options))
        try:
            output = run(owner, *args, **options)
        finally:
            self._is_inside = False
            self._arm()
        with torch.no_grad():
            losses = pipelining.losses_in(owner, options)[known:]
            self._outputs[kind].learn(shapes, (output, losses))
        self._evaluated += time.monotonic() - began
        self._quiet.add(kind) if collectives == self._collectives else self._quiet.discard(kind)
        return output

    def _parameters_of(self, owner: Any) -> list[torch.Tensor]:
        """The list is made again after each step that runs, as a model may get new ones."""
        if id(owner) not in self._parameters:
            modules = [stage.submod for stage in pipelining.stages_of(owner)] or [owner]
            found = [each for module in modules for each in module.parameters()]
            self._parameters[id(owner)] = owner, found
        return self._parameters[id(owner)][1]

    def _skips(self, wish: Decision | None) -> bool:
        """Whether to skip this forward. Once one forward of a step has run, the rest run too."""
        if self._is_running:
            return False
        step, is_first = self._last_step + 1, not self._forwards
        is_done = self._job.plan is not None and step > max(self._job.plan)
        if is_first and (is_done or time.monotonic() > self._deadline):
            self.ballots.stop_soon()
        decision = self.ballots.vote((step, self._forwards), self._wish(step, wish), self._token())
        self._forwards += 1
        if decision is Decision.STOP:
            self.stop()
        if is_first:
            self.is_checked = decision is Decision.CHECK
            self._late = self._late + 1 if decision is Decision.LATE else self._late
        if decision is Decision.SKIP:
            self._late = 0
            self.idling.start()
            if not self.reached.first_skipped:
                self.reached.first_skipped = step
                self.tell()
        else:
            self._is_running = True
            self.idling.stop()
        self.hooks.is_skipping = not self._is_running
        return self.hooks.is_skipping

    def _wish(self, step: int, own: Decision | None) -> Decision:
        job = self._job
        if job.plan is not None:
            return Decision.CHECK if step in job.plan else Decision.RUN if own else Decision.SKIP
        if own is Decision.CHECK:
            self.ballots.check_next(1 + bool(self._forwards))
        power = step.bit_length() - 1
        is_sampled = step >= _FIRST_SAMPLE and power % 2 and step - 2**power < _SAMPLE_LENGTH
        is_sampled = is_sampled and self._quickest < _QUICK_STEP
        is_awaited = any(times < _MOST_AWAITED for times in self._awaited.values())
        self._awaited.update(self._awaited.keys())
        must_run = job.runs[0] <= step <= job.runs[1] or self._late >= _MOST_LATE
        if step <= job.first_steps or own is Decision.CHECK:
            return Decision.CHECK
        return Decision.RUN if own or is_sampled or is_awaited or must_run else Decision.SKIP

    def _token(self) -> object:
        """Ranks whose learning rates have parted must run a step, which then shows it."""
        first = next(iter(self.idling.optimizers.values()), None)
        rate = first and first.param_groups[0].get("lr")
        return rate if isinstance(rate, float) else None

    def _skips_aside(self, module: Any, kind: Hashable, is_known: bool) -> bool:
        """A long evaluation is skipped too, by each rank for itself, if it never communicates."""
        if not getattr(module, "training", False) and not torch.is_grad_enabled():
            self.events.note(Event.EVALUATION, kind[:2])  # type: ignore[index]
        if time.monotonic() > self._deadline + _GRACE:
            self.stop()
        self._tell_now_and_then()
        is_slow = self._evaluated > _EVALUATION_SECONDS and self._job.runs[1] < sys.maxsize
        return is_known and is_slow and kind in self._quiet and not self._forwards

    def stop(self) -> None:
        self.reached.has_stopped = True
        self.reached.is_over_budget = time.monotonic() > self._deadline
        self._stop()

    def communicated(self, call: Call) -> None:
        self._collectives += 1

    def began(self, step: Step) -> None:
        self._step, self._began = step, time.monotonic()
        if self._is_armed and not (self._is_inside or self._forwards):
            self._skips(Decision.RUN)  # No call of ours has seen it, and still it is voted on.

    def ran_aside(self, module: nn.Module) -> None:
        is_evaluated = not (self._is_armed or module.training or torch.is_grad_enabled())
        if is_evaluated and next(module.parameters(), None) is not None:
            self.events.note(Event.EVALUATION, (id(module), call_site()))

    def before(self, update: OptimizerStep) -> None:
        self._checked.update(update.groups)
        self._awaited.pop(id(update.optimizer), None)
        self.idling.optimizers[id(update.optimizer)] = update.optimizer
        self.idling.trained.update(each for each in update.groups if each.grad is not None)
        self._note_rate(self._step.number, update.optimizer)

    def after(self, update: OptimizerStep) -> None:
        step, self._parameters = self._step, {}
        if step.number > self._last_step:
            self.reached.in_full += 1
            self._endings.add(self._previous)
            self._quickest = min(self._quickest, time.monotonic() - self._began)
        self._end_step(step.number)
        if step.number >= self._job.first_steps:
            self._deadline = min(self._deadline, time.monotonic() + self._job.budget)
        self.tell()
        is_seen = step.calls or any(
            is_compiled(next(iter(m.names))) for m in step.models if m.names
        )
        if not self._is_armed and isinstance(update.optimizer, Optimizer) and is_seen:
            self._is_armed = True
            self._arm()
        if not self._is_armed:
            self.is_checked = step.number < self._job.first_steps
            if time.monotonic() > self._deadline:
                self.stop()

    def before_idle_step(self, optimizer: Optimizer) -> None:
        self._note_rate(self._last_step + bool(self._forwards), optimizer)
        self.idling.before_step(optimizer)

    def stepped_idly(self, optimizer: Any) -> None:
        self.idling.after_step()
        if id(optimizer) not in self.idling.optimizers and isinstance(optimizer, Optimizer):
            self._awaited[id(optimizer)] += 0  # Steps run until it has stepped in one of them.
        if self._forwards:
            if self._previous not in self._endings:
                self.reached.odd_step = self.reached.odd_step or self._last_step + 1
            self.hooks.skip_step()
            self._end_step(self._last_step + 1)
            self._tell_now_and_then()

    def _end_step(self, number: int) -> None:
        if number > self._last_step and (self._indices or self.reached.samples):
            self.reached.samples.append(self._indices)
        self._indices = 0
        self._last_step, self._forwards, self._is_running = number, 0, False
        self._evaluated, self._previous = 0.0, None

    def _note_rate(self, step: int, optimizer: Any) -> None:
        """Notes the first optimizer's learning rate, each time that it changes."""
        rate, rates = optimizer.param_groups[0].get("lr"), self.reached.rates
        is_first = optimizer is next(iter(self.idling.optimizers.values()), None)
        self.reached.has_scheduler |= "initial_lr" in optimizer.param_groups[0]
        if is_first and isinstance(rate, float) and (not rates or rates[-1][1] != rate):
            rates.append((step, rate))

    def _tell_now_and_then(self) -> None:
        if time.monotonic() > self._told + _PROGRESS_SECONDS:
            self.tell()

    def tell(self, is_last: bool = False) -> None:
        reached, self._told = self.reached, time.monotonic()
        reached.step, reached.events = self._last_step, self.events.counts()
        reached.is_past_first = self._deadline < float("inf")
        self._reporter.send(reached if is_last else reached.in_brief())

    def closed(self) -> None:
        self.idling.stop()
        self.reached.unchecked = unchecked_optimizers(self._checked)
        self.tell(is_last=True)


def unchecked_optimizers(checked: set[torch.Tensor]) -> list[str]:
    """Describes the optimizers that have parameters to train, none of which has been checked."""
    found = []
    for each in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
        own = [p for group in getattr(each, "param_groups", ()) for p in group["params"]]
        if checked and any(p.requires_grad for p in own) and checked.isdisjoint(own):
            found.append(f"{type(each).__name__}, of {sum(p.numel() for p in own):,} elements")
    return found


def _state_of(owner: Any) -> Hashable:
    """What changes a forward without showing in its arguments."""
    inner = getattr(owner, "require_backward_grad_sync", None)
    return getattr(owner, "training", None), inner, torch.is_autocast_enabled()


def _kind(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.dim(), tensor.requires_grad
