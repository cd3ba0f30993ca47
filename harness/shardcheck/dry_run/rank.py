"""The listener of a rank in a dry run. It says what each allocation holds, and counts traffic."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.backend.registry import create
from shardcheck.compat import c10d, ddp, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import in_backward, outside_modes, plain_parts, tree_leaves
from shardcheck.dry_run import allocator, roles
from shardcheck.dry_run.exchange import Mailbox, SampledCollectives
from shardcheck.dry_run.kernels import fuse_flex_attention, skip_triton_kernels
from shardcheck.dry_run.memory import Interval, MemoryLog
from shardcheck.dry_run.traffic import Traffic
from shardcheck.dry_run.weights import keep_weights_empty
from shardcheck.protocol.dry_run import KINDS, RecordUsage, StepTaken, Usage
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import RankSpec, Report
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.reporter import Reporter
from shardcheck.world.journal import caller

_UNLIMITED = 2**62


class UsageRecorder(Listener):
    """Reports the rank's memory, traffic and FLOPs."""

    def __init__(self, spec: RankSpec, reporter: Reporter, order: RecordUsage) -> None:
        assert spec.store and spec.running
        self._spec, self._reporter = spec, reporter
        self._capacity = capacity = order.capacity or _UNLIMITED
        self._may_ask, self._unanswered = order.may_ask, dict[str, None]()
        self._lines, self._reads, self._bounds = {"": 0}, dict[str, None](), dict[str, None]()
        self._stretches, self._kinds = [Interval(0, 0, "other")], dict[int, str]()
        self._hooked = WeakIdKeyDictionary()
        self._step, self._steps = Step(0), 0
        self._usage: Usage | None = None
        self._traffic, self._flops = Traffic(spec.rank, spec.local_size), 0
        self._device = device = create(spec.backend).start_dry_run(
            capacity, self._number_line, self._note_read, self._note_bound
        )
        self._exchange = SampledCollectives(
            device, Mailbox(spec.store), spec.running, self._miss_peer
        )
        self._exchange.on_buffers = lambda tensors: self._label(tensors, "communication buffers")
        keep_weights_empty(device, reporter.changed)
        skip_triton_kernels(device, reporter.changed)
        fuse_flex_attention(reporter.changed)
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

    def _number_line(self) -> int:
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
        """Of two kinds, the earlier in `KINDS` counts: a gradient may be sent as it is."""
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
        self._traffic.add(call, getattr(torch, call.dtype or "uint8").itemsize)

    def before(self, update: OptimizerStep) -> None:
        self._label(update.groups, "parameters")
        self._label((parameter.grad for parameter in update.groups), "gradients")
        self._begin("optimizer temporaries")

    def _label_state(self, optimizer: Optimizer, *_: object) -> None:
        """Of every optimizer, as the one that the script steps may only wrap others."""
        self._label(tree_leaves(list(optimizer.state.values())), "optimizer state")

    def after(self, update: OptimizerStep) -> None:
        self._begin("other")
        self._steps = self._step.number
        self._reporter.send(StepTaken(self._steps))

    def closed(self) -> None:
        """A rank that goes on past its steps keeps their figures."""
        self._usage = self._usage or self._measure()
        reads, bounds = list(filter(None, self._reads)), list(self._bounds)
        unanswered = list(self._unanswered)
        self._reporter.send(replace(self._usage, reads=reads, bounds=bounds, unanswered=unanswered))

    def _measure(self) -> Usage:
        rows = self._device.allocations()
        log = MemoryLog(rows, self._stretches, self._kinds, list(self._lines))
        requests = rows[["size", "stream", "allocated", "released"]].tolist()
        expandable = allocator.has_expandable_segments(os.environ)  # The script may have set it.
        return Usage(
            steps=self._steps,
            peak=log.peak,
            reserved=allocator.reserved(requests, expandable),
            has_expandable_segments=expandable,
            moment=log.moment(),
            at_peak=log.at_peak(),
            largest=log.largest(),
            overflow=log.overflow(self._capacity),
            timeline=log.timeline(),
            traffic=self._traffic.rows(),
            flops=self._device.flops() - self._flops,
        )
