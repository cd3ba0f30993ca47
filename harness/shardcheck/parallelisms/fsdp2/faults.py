"""The known ways in which a model goes wrong under FSDP2."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import fsdp
from shardcheck.compat.fsdp import Unit
from shardcheck.compat.tensors import storage_id
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.names import Names
from shardcheck.oracle.record import title
from shardcheck.oracle.tensors import ParityError
from shardcheck.protocol.wording import name_ranks
from shardcheck.world import Trace

Parameters = dict[str, nn.Parameter]


def left_gathered(parameters: Parameters, units: list[Unit]) -> Iterator[Difference]:
    for unit in units:
        for name in unit.parameters:
            if name in parameters and not isinstance(parameters[name], DTensor):
                yield Difference(
                    Kind.LEFT_GATHERED,
                    f"a forward in shard() has left {unit.name} gathered. An optimizer that is "
                    f"built now holds the gathered copy of {name}, and its shards are never "
                    "updated",
                )


def tied_across_units(held: dict[nn.Parameter, str], names: Names) -> Iterator[Difference]:
    for name, copies in Counter(held.values()).items():
        if copies > 1:
            yield Difference(
                Kind.TIED_ACROSS_UNITS,
                f"{' and '.join([name, *names.aliases(name)])} are one tied weight, which sharding "
                "split in two: they are tied across units, or to_empty() came before fully_shard",
            )


def uneven_use(units: list[Unit], ranks: list[dict[str, Any]]) -> Iterator[Difference]:
    """`ranks` holds each rank's `calls` and `gradients` in the unsharded model."""
    modules = [module for unit in units for module in unit.modules]
    calls = [[name for name in rank["calls"] if name in modules] for rank in ranks]
    for module in modules:
        if 0 < len(users := [r for r, own in enumerate(calls) if module in own]) < len(ranks):
            yield Difference(
                Kind.UNIT_ON_SOME_RANKS,
                f"a branch that only some ranks use: the unit {title(module)} runs on "
                f"{name_ranks(users)} only, so its collectives would hang or pair up with "
                "another unit's",
            )
    for r, own in enumerate(calls):
        for ours, theirs in zip_longest(calls[0], own):
            if ours != theirs:
                a, b = (title(name) if name is not None else "nothing" for name in (ours, theirs))
                yield Difference(
                    Kind.ORDER_OF_UNITS,
                    f"the ranks' collectives would serve different units: where rank 0 runs {a}, "
                    f"rank {r} runs {b}",
                )
    if 0 < len(idle := [r for r, rank in enumerate(ranks) if not rank["gradients"]]) < len(ranks):
        yield Difference(
            Kind.IDLE_RANK,
            f"the loss on {name_ranks(idle)} does not depend on the model, so the other ranks "
            "would wait for ever in backward",
        )
    for unit in units:
        for name in () if unit.setting("reduce_scatter_unused_params") else unit.parameters:
            users = [r for r, rank in enumerate(ranks) if name in rank["gradients"]]
            if 0 < len(users) < len(ranks):
                yield Difference(
                    Kind.GRADIENT_ON_SOME_RANKS,
                    f"a branch that only some ranks use: {name} gets a gradient on "
                    f"{name_ranks(users)} only, so the ranks would reduce different parameters of "
                    f"{unit.name}",
                )


def served(trace: Trace) -> dict[str, list[str]]:
    """Says, by group, which unit each of a rank's collectives served."""
    found: dict[str, list[str]] = {}
    for call in trace:
        if call.unit:
            found.setdefault(call.group, []).append(f"{call.op} of {call.unit}")
    return found


def crossed_collectives(ranks: list[dict[str, list[str]]]) -> Difference | None:
    """`ranks` holds what each one's collectives `served`."""
    first: dict[str, int] = {}
    for rank, groups in enumerate(ranks):
        for group, calls in groups.items():
            other = first.setdefault(group, rank)
            for theirs, ours in zip(ranks[other][group], calls, strict=False):
                if ours != theirs:
                    return Difference(
                        Kind.ORDER_OF_UNITS,
                        f"the ranks' collectives served different units: the {theirs} on rank "
                        f"{other} met the {ours} on rank {rank}. Equal sizes hide this",
                    )
    return None


def still_gathered(now: Parameters, held: Parameters, units: list[Unit]) -> Iterator[Difference]:
    for unit in units:
        for name in unit.parameters if unit.setting("reshard_after_backward") else ():
            if name in held and held[name].requires_grad and now.get(name) is not held[name]:
                yield Difference(
                    Kind.STILL_GATHERED,
                    f"{name} is not sharded again after backward, so the next forward of "
                    f"{unit.name} would miss the optimizer's update. Either its backward hooks "
                    "never ran, or a forward came after them",
                )


@contextmanager
def freed_storage_named(units: list[Unit]) -> Iterator[None]:
    """Raise when backward is about to read a freed parameter. Some kernels would crash."""

    def unpack(tensor: torch.Tensor) -> torch.Tensor:
        local = shards.local(tensor)
        if tensor.numel() and not local.untyped_storage().size():
            for unit in units:
                for name, gathered in fsdp.gathered_parameters(unit):
                    if storage_id(gathered) == storage_id(local):
                        raise ParityError(
                            f"backward needs {name}, but its unit, {unit.name}, has freed it "
                            "(a storage of size 0)"
                        )
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        yield


def freed_by_shape(error: BaseException, held: Parameters, units: list[Unit]) -> str:
    """torch's own message gives only a shape."""
    if not (found := re.search(r"sizes \[([\d, ]*)\].*storage of size 0", str(error))):
        return ""
    shape = sorted(map(int, re.findall(r"\d+", found[1])))
    return " or ".join(
        f"{name} (unit {unit.name})"
        for unit in units
        for name, gathered in fsdp.gathered_parameters(unit)
        if name in held
        and sorted(held[name].shape) == shape
        and not gathered.untyped_storage().size()
    )
