"""The listener of a rank in a dry run. It says what each allocation holds, and counts traffic."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.backend.registry import create
from shardcheck.compat import builtins, c10d, ddp, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import in_backward, outside_modes, plain_parts, tree_leaves
from shardcheck.dry_run import capacity, roles
from shardcheck.dry_run.allocator_options import AllocatorOptions, settings_in
from shardcheck.dry_run.compiled import CompiledGraphs
from shardcheck.dry_run.exchange import Mailbox, SampledCollectives
from shardcheck.dry_run.growth import GrowthOfSteps, keeping_line
from shardcheck.dry_run.host import HostMemory
from shardcheck.dry_run.kernels import fuse_flex_attention, skip_triton_kernels
from shardcheck.dry_run.memory import Interval, MemoryLog, Place
from shardcheck.dry_run.traffic import Traffic
from shardcheck.dry_run.weights import keep_weights_empty
from shardcheck.protocol.dry_run import KINDS, Growth, RecordUsage, StepTaken, Usage, UsesCompiler
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import Report
from shardcheck.protocol.whole_job import Event
from shardcheck.protocol.wording import amount, count
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.session import Session
from shardcheck.world.journal import caller

_REPORT_EVERY = 10
"""Reports before the end take at most one part in so many of a rank's time."""


class UsageRecorder(Listener):
    """Reports the rank's memory, traffic and FLOPs."""

    def __init__(self, session: Session, order: RecordUsage) -> None:
        self._spec, self._reporter = spec, reporter = session.spec, session.reporter
        assert spec.store and spec.running
        self._devices, self._capacity = session.devices, order.capacity
        self._host, self._communicators = HostMemory(), set[object]()
        self._settings: str | None = None
        self._devices.on_start = self._read_settings
        self._growth, self._skipper = GrowthOfSteps(), session.skipper
        self._patience = time.monotonic() + (
            job.budget / 2 if (job := session.request.whole_job) else 0
        )
        if self._skipper:
            self._skipper.subscribers.append(self._note_event)
        self._may_ask, self._unanswered = order.may_ask, dict[str, None]()
        self._lines, self._reads, self._bounds = {"": 0}, dict[str, None](), dict[str, None]()
        self._stretches, self._kinds = [Interval(0, 0, "other")], dict[int, str]()
        self._hooked = WeakIdKeyDictionary()
        self._step, self._steps = Step(0), 0
        self._usage: Usage | None = None
        self._first_steps, self._next_report = session.request.steps, 0.0
        self._traffic, self._flops = Traffic(spec.rank, spec.local_size), 0
        self._device = device = create(spec.backend).start_dry_run(
            self._number_line, self._note_read, self._note_bound
        )
        self._exchange = SampledCollectives(
            device, Mailbox(spec.store), spec.running, self._miss_peer
        )
        self._exchange.on_buffers = lambda tensors: self._label(tensors, "communication buffers")
        self.compiled = CompiledGraphs(
            session.devices, device, session.request.compiles, lambda: reporter.send(UsesCompiler())
        )
        keep_weights_empty(device, reporter.changed)
        skip_triton_kernels(device, reporter.changed)
        fuse_flex_attention(device, reporter.changed)
        for name in ("numpy", "tolist"):  # They read a tensor's memory with no operator.
            patches.wrap(Reason.DRY_RUN, torch.Tensor, name, self._read_memory)
        register_optimizer_step_post_hook(self._label_state)
        c10d.before_default_groups(self._check_place)

    def _check_place(self, _: object, rank: int, size: int) -> None:
        """The ranks that run were chosen by the launcher's numbers."""
        spec, where = self._spec, caller()
        if (rank, size) == (spec.rank, spec.size):
            return
        text = f"rank {spec.rank} of {spec.size} starts its process group as rank {rank} of {size}"
        if (rank, size) == (spec.local_rank, spec.size):
            text = f"{text}, which is its LOCAL_RANK. On several nodes, the job would hang there."
            self._reporter.abort(Report("failed", text, where))
        self._reporter.refuse(f"{text}, at {where}. A dry run needs the launcher's ranks.")

    def _read_settings(self) -> None:
        """torch reads the allocator's variable as CUDA starts, and never again."""
        if self._settings is None:
            self._settings = settings_in(os.environ)

    def _number_line(self) -> int:
        if self._devices.backend.memory_allocated():
            self._read_settings()
        line = caller() + (" (backward)" if in_backward() else "")
        return self._lines.setdefault(line, len(self._lines))

    def _note_read(self) -> None:
        if not ddp.is_verifying():
            self._reads[caller()] = None

    def _read_memory(self, read: Callable[..., Any], tensor: Any, *args: Any, **more: Any) -> Any:
        if "none" in map(self._device.values, plain_parts(tensor)):
            self._note_read()
        return read(tensor, *args, **more)

    def _note_bound(self, op: str) -> None:
        self._bounds[f"{op} at {caller()}"] = None

    def _miss_peer(self, op: str, peer: int, members: list[int]) -> None:
        if self._may_ask:
            self._reporter.send(roles.needs_for(op, self._spec.rank, peer, members))
            self._reporter.abort(Report("passed"))
        self._unanswered[call := f"the {op} at {caller()}, with a rank that was not run"] = None
        self._reporter.note(call)

    def _label(self, tensors: Iterable[Any], kind: str) -> None:
        """Notes what kind of memory these tensors are.

        If one gets two kinds, as a gradient that is sent does, the earlier in `KINDS` counts.
        """
        with outside_modes():
            for part in (part for tensor in tensors for part in plain_parts(tensor)):
                row = self._device.allocation_of(part)
                self._kinds[row] = min(self._kinds.get(row, kind), kind, key=KINDS.index)

    def _begin(self, kind: str) -> None:
        self._stretches.append(Interval(self._device.now(), self._step.number, kind))

    def began(self, step: Step) -> None:
        self._step, self._flops = step, self._device.flops()
        self._traffic = Traffic(self._spec.rank, self._spec.local_size)
        self._begin("activations")
        self._growth.note(step.number, self._device.now(), self._devices.backend.memory_allocated())
        grows = self._growth.matters(self._capacity) or self._growth.is_suspected()
        if self._skipper and grows and time.monotonic() < self._patience:
            self._skipper.ballots.check_next(1)  # A step that keeps memory is no repeat.

    def skipped(self, number: int) -> None:
        self._steps = number
        self._stretches.append(Interval(self._device.now(), number, "other", "after"))
        self._stop_if_full()

    def _note_event(self, event: Event) -> None:
        if event in (Event.EVALUATION, Event.SAVE, Event.LOAD):
            kind = "activations" if event is Event.EVALUATION else "other"
            phase = f"in the {event} after"
            self._stretches.append(Interval(self._device.now(), self._steps, kind, phase))
        if event is Event.SAVE and self._steps:
            self._report_so_far()

    def _report_so_far(self) -> None:
        """A rank may be ended with no warning, as when the script uploads what it has saved."""
        if (began := time.monotonic()) > self._next_report:
            self._report(self._measure())
            self._next_report = began + _REPORT_EVERY * (time.monotonic() - began)

    def _stop_if_full(self) -> None:
        if self._skipper and self._devices.backend.peak_memory() > (self._capacity or math.inf):
            self._skipper.ballots.stop_soon()

    def found(self, params: list[LocalParameter]) -> None:
        self._label((each.tensor for each in params), "parameters")
        self._follow(each.tensor for each in params)

    def returned(self, module: nn.Module, name: str, output: Any) -> None:
        """FSDP's gathered copies are the module's parameters only now."""
        self._follow(module.parameters(recurse=False))

    def _follow(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in (each for each in parameters if each not in self._hooked):
            self._hooked[parameter] = None
            self._label([parameter], "parameters")
            if parameter.requires_grad and parameter.is_leaf:
                parameter.register_post_accumulate_grad_hook(
                    lambda each: self._label([each.grad], "gradients")
                )

    def communicated(self, call: Call) -> None:
        if len(call.members) > 1 and call.is_on_device:
            is_alone = call.peer is not None and c10d.batching_of_this_call() is c10d.Batching.NONE
            self._communicators.add((call.group, call.peer if is_alone else None))
        self._traffic.add(call, getattr(torch, call.dtype or "uint8").itemsize)

    def before(self, update: OptimizerStep) -> None:
        self._label(update.groups, "parameters")
        self._label((parameter.grad for parameter in update.groups), "gradients")
        self._begin("optimizer temporaries")

    def _label_state(self, optimizer: Optimizer, *_: object) -> None:
        """Labels the state of every optimizer, as the script's own may only wrap others."""
        self._label(tree_leaves(list(optimizer.state.values())), "optimizer state")

    def after(self, update: OptimizerStep) -> None:
        self._begin("other")
        self._steps = self._step.number
        self._host.look_at_workers()
        if self._steps > 1:
            self._stop_if_full()
        self._reporter.send(StepTaken(self._steps))
        if self._skipper and self._steps == self._first_steps:
            self._report_so_far()

    def closed(self) -> None:
        """A rank that goes on past its steps keeps their figures."""
        self._usage = self._usage or self._measure()
        self._report(self._usage)

    def _report(self, usage: Usage) -> None:
        reads, bounds = list(filter(None, self._reads)), list(self._bounds)
        unanswered = list(self._unanswered)
        self._reporter.send(replace(usage, reads=reads, bounds=bounds, unanswered=unanswered))

    def _measure(self) -> Usage:
        everywhere = self._device.allocations()
        numbers = numpy.flatnonzero(everywhere["place"] == Place.DEVICE)
        places = {number: at for at, number in enumerate(numbers.tolist())}
        kinds = {places[row]: kind for row, kind in self._kinds.items() if row in places}
        log = MemoryLog(everywhere[numbers], self._stretches, kinds, list(self._lines))
        usage = Usage(
            steps=self._steps,
            peak=log.peak,
            reserved=0,
            moment=log.moment(),
            at_peak=log.at_peak(),
            largest=log.largest(),
            overflow="",
            timeline=log.timeline(),
            traffic=self._traffic.rows(),
            flops=self._device.flops() - self._flops,
            host=self._host.at_peak(everywhere),
            unpredicted=list(self.compiled.unpredicted),
        )
        limit = self._play(log, usage)
        usage.growth = self._describe_growth(log, numbers, limit - usage.needed)
        return usage

    def _play(self, log: MemoryLog, usage: Usage) -> float:
        """Adds what the allocator would do. Returns the bytes that it may have."""
        self._read_settings()
        given, size = self._devices.given, len(self._communicators)
        settings = given.get(builtins.ALLOCATOR_SETTINGS, [self._settings])[0]
        options = AllocatorOptions.parse(settings)
        usage.has_expandable_segments = options.expandable_segments
        usage.beside = {
            "CUDA's context": capacity.CONTEXT,
            f"NCCL, with {count(size, 'communicator')}": size * capacity.COMMUNICATOR,
        }
        card = self._capacity or math.inf
        share = given.get("set_per_process_memory_fraction", [1.0])[0]
        limit = min(card - sum(usage.beside.values()), card * share)
        requests = capacity.Requests(log.allocations, options)
        usage.reserved = enough = requests.play().allocator.most_reserved
        too_little = log.peak
        if enough > limit:
            tight = requests.play(limit)
            usage.retries = tight.allocator.retries
            if tight.failed_row is None:
                enough = tight.allocator.most_reserved
            else:
                too_little, cached = max(too_little, int(limit)), tight.allocator.reserved
                cached -= tight.allocator.allocated
                usage.overflow = log.request(tight.failed_row)
                usage.overflow += f" and {amount(cached)} in pieces between those" * bool(cached)
        usage.needed = requests.least_limit(too_little, enough)
        return limit

    def _describe_growth(
        self, log: MemoryLog, numbers: numpy.ndarray, room: float
    ) -> Growth | None:
        steps = self._growth
        if not steps.matters(self._capacity) or not (rows := log.made_between(*steps.times)):
            return None
        kept = int(numbers[rows[0]])
        keeper = keeping_line(lambda tensor: self._device.allocation_of(tensor) == kept)
        growth = Growth(steps.size, log.lines[log.allocations["line"][rows[0]]], keeper)
        if room < math.inf:
            unseen = steps.missed_by(self._steps, self._devices.backend.memory_allocated())
            growth.last_step = self._steps + 1 + int(room - unseen) // steps.size
        return growth
