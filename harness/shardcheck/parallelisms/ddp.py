"""`DistributedDataParallel`."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardcheck.compat import ddp
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.parallelisms.parallelism import Facts, Parallelism, ShardedModel, add_attributes
from shardcheck.protocol.wording import name_ranks
from shardcheck.world import Trace

_SKIPS = "so DDP starts no reduction there, and the other ranks wait for ever"


class Ddp(Parallelism):
    """Replicas whose gradients are averaged in buckets, during backward."""

    def __init__(self, subject: ShardedModel) -> None:
        super().__init__(subject)
        modules = subject.modules().items()
        self._wrappers = {m: name for m, name in modules if isinstance(m, DistributedDataParallel)}
        self.has_own_state_dict = any(self._wrappers.values())  # An inner one adds to the keys.
        self._synced: dict[nn.Module, bool] = {}
        """For each wrapper that ran, whether its last forward asked for a reduction."""
        self._got_gradients = False

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def reduces_in(self, trace: Trace) -> list[torch.dtype]:
        """A hook may compress."""
        calls = (
            trace.of("all_reduce") if any(map(ddp.has_communication_hook, self._wrappers)) else []
        )
        return [getattr(torch, call.dtype) for call in calls]

    def buffers_come_from(self) -> int | None:
        groups = (w.process_group for w in self._wrappers if w.will_sync_module_buffers())
        return next((dist.get_global_rank(group, 0) for group in groups), None)

    def add_methods(self, model: nn.Module) -> None:
        for name in self._wrappers.values():
            module = model.get_submodule(name)
            add_attributes(
                module, module=module, no_sync=nullcontext, require_backward_grad_sync=True
            )

    def foreseen_faults(self, ranks: list[dict[str, Any]]) -> Iterator[Difference]:
        names = self.subject.parameters()
        if idle := [number for number, rank in enumerate(ranks) if not rank["gradients"]]:
            text = f"the loss on {name_ranks(idle)} does not depend on the model, {_SKIPS}"
            yield Difference(Kind.IDLE_RANK, text)
        for wrapper in self._wrappers:
            if wrapper.find_unused_parameters or wrapper.static_graph:
                continue
            for name in (names[p] for p in wrapper.parameters() if p.requires_grad):
                unused = [n for n, rank in enumerate(ranks) if name not in rank["gradients"]]
                if (
                    unused
                    and self.subject.names.has(name)
                    and name not in wrapper.parameters_to_ignore
                ):
                    text = f"{name} is unused on {name_ranks(unused)}, so DDP never reduces its"
                    yield Difference(Kind.UNUSED_PARAMETER, f"{text} bucket")

    @contextmanager
    def watching(self, is_at_risk: bool) -> Iterator[None]:
        def note_forward(wrapper: Any, args: Any) -> None:
            if torch.is_grad_enabled():
                self._synced[wrapper] = wrapper.require_backward_grad_sync

        def note_gradient(parameter: torch.Tensor) -> None:
            self._got_gradients = True

        self._synced, self._got_gradients = {}, False
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.register_forward_pre_hook(note_forward))
                for parameter in (p for p in wrapper.parameters() if p.requires_grad):
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(note_gradient))
            yield

    def faults_of_pass(self, trace: Trace) -> Iterator[Difference]:
        waited_for = [wrapper for wrapper, is_synced in self._synced.items() if is_synced]
        if waited_for and not self._got_gradients:
            for wrapper in waited_for:
                ddp.reduce_zeros(wrapper)  # type: ignore[arg-type]
            yield Difference(
                Kind.IDLE_RANK, f"backward does not reach the model on this rank, {_SKIPS}"
            )

    def facts(self, step: int) -> Facts:
        return facts_of_wrappers(self._wrappers, self._synced)


def facts_of_wrappers(wrappers: Collection[Any], is_synced: dict[nn.Module, bool]) -> Facts:
    yield Fact.DDP_NEVER_RAN, any(wrapper not in is_synced for wrapper in wrappers)
    yield Fact.DDP_UNDER_NO_SYNC, not all(is_synced.values())
    yield Fact.DDP_HOOK, any(map(ddp.has_communication_hook, wrappers))
