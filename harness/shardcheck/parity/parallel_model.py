"""Before the first step: shard a copy of the model, and check what sharding made of it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardcheck.compat import fsdp
from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected, ParityError, buffers_of, parameters_of
from shardcheck.oracle.copies import ModelCopies
from shardcheck.parallelisms.fsdp2 import pitfalls
from shardcheck.parallelisms.fsdp2.host import Fsdp2
from shardcheck.parity.errors import exchange_or_raise, raise_if
from shardcheck.world import World

Shard = Callable[[Any, DeviceMesh], Any]


class ParallelModel:
    """The model under test, as the user's `shard` function left it."""

    def __init__(self, world: World, copies: ModelCopies, shard: Shard, seed: int) -> None:
        __tracebackhide__ = True
        when, original = "before step 1", copies.original
        self.model = copies.make() if copies.on_meta else copies.make().to(world.device)
        world.backend.seed(seed)
        try:
            with (
                _fresh_memory_is_nan(copies.on_meta or bool(buffers_of(original))),
                _forwards_noted(self.model) as ran,
            ):
                returned = shard(self.model, world.mesh())
        except NotImplementedError as error:
            if "contiguous" in str(error):
                raise_if(pitfalls.not_contiguous(self.model), when)
            raise
        wraps = isinstance(returned, nn.Module) and any(m is self.model for m in returned.modules())
        self.entry = returned if wraps else self.model
        """What the loss is given: the model, or the wrapper that `shard` returned."""
        self.units = fsdp.units(self.model)
        self.parallelism = Fsdp2(self.units)
        self.parameters = parameters_of(self.model)
        if not world.backend.has("reduce_avg"):
            for unit in self.units:
                next(iter(unit.modules.values())).set_force_sum_reduction_for_comms(True)

        problem = (
            pitfalls.nothing_sharded(self.units)
            or pitfalls.left_on_meta(self.model)
            or pitfalls.tied_across_units(original, self.model)
            or pitfalls.mixed_dtypes(self.model, self.units)
            or _renamed(parameters_of(original), self.parameters)
            or (None if ran else _changed_buffer(original, self.model))
        )
        built = {n: _checksum(p) for n, p in parameters_of(original).items() if not p.is_meta}
        ranks = exchange_or_raise(
            world,
            problem,
            when,
            {"built": built, "pieces": None if problem else self.local_shards()},
        )
        raise_if(pitfalls.differing_initialisation([rank["built"] for rank in ranks]), when)
        self.start = self._starting_values(original, [rank["pieces"] for rank in ranks], when)
        if copies.on_meta:
            exchange_or_raise(world, pitfalls.never_initialised(self.start), when)

    def local_shards(self) -> dict[str, shards.LocalShard]:
        return {name: shards.local_shard(parameter) for name, parameter in self.parameters.items()}

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: shards.local(buffer).cpu() for name, buffer in buffers_of(self.model).items()}

    def assemble(self, ranks: list[dict[str, shards.LocalShard]]) -> dict[str, torch.Tensor]:
        return {
            name: shards.assemble([rank[name] for rank in ranks if name in rank], parameter.shape)
            for name, parameter in self.parameters.items()
            if any(name in rank for rank in ranks)
        }

    def _starting_values(
        self, original: nn.Module, ranks: list[dict[str, shards.LocalShard]], when: str
    ) -> dict[str, torch.Tensor]:
        """What was built on the meta device has no value but the one that `shard` gave it."""
        __tracebackhide__ = True
        for name, built in parameters_of(original).items():
            pieces = [{name: rank[name]} for rank in ranks]
            if built.is_meta:
                if not any(piece[name]["values"].isnan().any() for piece in pieces):
                    raise_if(pitfalls.repeating_shards(pieces), when)
                continue
            dtype = self.parameters[name].dtype
            expected = Expected(shards.local_shard(built)["values"].to(dtype), 0.0, dtype)
            for number, rank in enumerate(ranks):
                if problem := expected.mismatch(f"the freshly sharded {name}", rank[name]):
                    raise_if(pitfalls.repeating_shards(pieces), when)
                    raise ParityError(
                        f"{when}, rank {number}: {problem}\n"
                        "If shard() is meant to set the values, build the model on the meta device."
                    )
        return self.assemble(ranks) | self.buffers()


def _checksum(tensor: torch.Tensor) -> str:
    raw = shards.local_shard(tensor)["values"].reshape(-1).view(torch.uint8)
    return hashlib.sha256(raw.numpy()).hexdigest()


def _renamed(before: dict[str, nn.Parameter], after: dict[str, nn.Parameter]) -> str | None:
    for name in before.keys() | after.keys():
        if name not in before or name not in after or before[name].shape != after[name].shape:
            return f"shard() added, removed or reshaped {name}. Hint: make that change in model()."
    return None


def _changed_buffer(original: nn.Module, model: nn.Module) -> str | None:
    """The reference starts from the sharded model's buffers, so it would share the fault."""
    now = buffers_of(model)
    for name, built in buffers_of(original).items():
        if built.is_meta or built.isnan().any():
            continue
        problem = None if name in now else f"the buffer {name} is gone"
        if name in now and now[name].shape == built.shape:  # Tensor parallelism may slice one.
            dtype = now[name].dtype
            expected = Expected(built.detach().cpu().to(dtype), 0.0, dtype)
            problem = expected.mismatch(f"the buffer {name}", shards.local_shard(now[name]))
        if problem:
            return (
                f"shard() lost what the constructor set: {problem}\nHint: to_empty() clears every "
                "buffer, and a state dict does not hold those with persistent=False. Set it again."
            )
    return None


@contextmanager
def _forwards_noted(model: nn.Module) -> Iterator[list[bool]]:
    """A trial forward may change buffers by right, as it does running statistics."""
    ran: list[bool] = []
    with ExitStack() as stack:
        for module in model.modules():
            if next(module.buffers(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: ran.append(True)))
        yield ran


@contextmanager
def _fresh_memory_is_nan(wanted: bool) -> Iterator[None]:
    """So that what `to_empty` allocates, and nothing then fills, can be told."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or int(wanted))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
