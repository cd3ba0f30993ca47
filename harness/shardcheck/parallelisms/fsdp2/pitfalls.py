"""The known ways in which a model goes wrong under FSDP2, each with a hint."""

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
from shardcheck.oracle.compare import ParityError, dtype_name
from shardcheck.oracle.names import Names
from shardcheck.oracle.passes import title
from shardcheck.protocol.wording import name_ranks
from shardcheck.world import Trace

Parameters = dict[str, nn.Parameter]


def left_gathered(parameters: Parameters, units: list[Unit]) -> Iterator[str]:
    for unit in units:
        for name in unit.parameters:
            if name in parameters and not isinstance(parameters[name], DTensor):
                yield (
                    f"a forward in shard() has left {unit.name} gathered. An optimizer that is "
                    f"built now holds the gathered copy of {name}, and its shards are never "
                    "updated. Hint: call reshard() after the trial forward."
                )


def tied_across_units(held: dict[nn.Parameter, str], names: Names) -> Iterator[str]:
    for name, copies in Counter(held.values()).items():
        if copies > 1:
            yield (
                f"{' and '.join([name, *names.aliases(name)])} are one tied weight, which sharding "
                "split in two: they are tied across units, or to_empty() came before fully_shard. "
                "Hint: put both modules in one unit, as in fully_shard([a, b]), or leave both to "
                "the unit around them."
            )


def mixed_dtypes(parameters: Parameters, units: list[Unit]) -> Iterator[str]:
    for unit in units:
        held = (name for name in unit.parameters if name in parameters)
        examples = {parameters[n].dtype: n for n in held if parameters[n].requires_grad}
        if len(examples) > 1 and len(unit.groups) == 1:
            both = " and ".join(f"{n} is {dtype_name(dtype)}" for dtype, n in examples.items())
            yield (
                f"{unit.name} holds trainable parameters of different dtypes: {both}. "
                "Hint: convert them to one dtype, or put them in separate units."
            )


def not_contiguous(model: nn.Module) -> str | None:
    names = [name for name, parameter in model.named_parameters() if not parameter.is_contiguous()]
    if not names:
        return None
    return f"{names[0]} is not contiguous, which FSDP2 refuses. Hint: call contiguous() on it."


def uneven_use(units: list[Unit], ranks: list[dict[str, Any]]) -> Iterator[str]:
    """`ranks` holds each rank's `calls` and `gradients` in the unsharded model."""
    modules = [module for unit in units for module in unit.modules]
    calls = [[name for name in rank["calls"] if name in modules] for rank in ranks]
    for module in modules:
        if 0 < len(users := [r for r, own in enumerate(calls) if module in own]) < len(ranks):
            yield (
                f"a branch that only some ranks use: the unit {title(module)} runs on "
                f"{name_ranks(users)} only, so its collectives would hang or pair up with "
                "another unit's. Hint: run it on every rank, or leave it to the unit around "
                "it and call set_reduce_scatter_unused_params(True) there."
            )
    for r, own in enumerate(calls):
        for ours, theirs in zip_longest(calls[0], own):
            if ours != theirs:
                a, b = (title(name) if name is not None else "nothing" for name in (ours, theirs))
                yield (
                    f"the ranks' collectives would serve different units: where rank 0 runs {a}, "
                    f"rank {r} runs {b}. Hint: run the units equally often, in one order."
                )
    if 0 < len(idle := [r for r, rank in enumerate(ranks) if not rank["gradients"]]) < len(ranks):
        yield (
            f"the loss on {name_ranks(idle)} does not depend on the model, so the other ranks "
            "would wait for ever in backward. Hint: return the model's output times zero."
        )
    for unit in units:
        for name in () if unit.setting("reduce_scatter_unused_params") else unit.parameters:
            users = [r for r, rank in enumerate(ranks) if name in rank["gradients"]]
            if 0 < len(users) < len(ranks):
                yield (
                    f"a branch that only some ranks use: {name} gets a gradient on "
                    f"{name_ranks(users)} only, so the ranks would reduce different parameters of "
                    f"{unit.name}. Hint: call set_reduce_scatter_unused_params(True) on that unit "
                    "(torch 2.13), or use the parameter on every rank, times zero if need be."
                )


def served(trace: Trace) -> dict[str, list[str]]:
    """By group, what each of a rank's collectives was for."""
    found: dict[str, list[str]] = {}
    for call in trace:
        if call.unit:
            found.setdefault(call.group, []).append(f"{call.op} of {call.unit}")
    return found


def crossed_collectives(ranks: list[dict[str, list[str]]]) -> str | None:
    """`ranks` holds what each one's collectives `served`."""
    first: dict[str, int] = {}
    for rank, groups in enumerate(ranks):
        for group, calls in groups.items():
            other = first.setdefault(group, rank)
            for theirs, ours in zip(ranks[other][group], calls, strict=False):
                if ours != theirs:
                    return (
                        f"the ranks' collectives served different units: the {theirs} on rank "
                        f"{other} met the {ours} on rank {rank}. Equal sizes hide this. "
                        "Hint: give every rank the same order of units, prefetches and reshards."
                    )
    return None


def still_gathered(now: Parameters, held: Parameters, units: list[Unit]) -> Iterator[str]:
    for unit in units:
        for name in unit.parameters if unit.setting("reshard_after_backward") else ():
            if name in held and held[name].requires_grad and now.get(name) is not held[name]:
                yield (
                    f"{name} is not sharded again after backward, so the next forward of "
                    f"{unit.name} would miss the optimizer's update. Either its backward hooks "
                    "never ran, or a forward came after them. Hint, for the latter: call reshard()."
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


def freed_by_shape(error: BaseException, held: Parameters, units: list[Unit]) -> Iterator[str]:
    """torch's own message gives only a shape."""
    found = re.search(r"sizes \[([\d, ]*)\].*storage of size 0", str(error))
    if not found:
        return
    shape = sorted(map(int, re.findall(r"\d+", found[1])))
    names = [
        f"{name} (unit {unit.name})"
        for unit in units
        for name, gathered in fsdp.gathered_parameters(unit)
        if name in held
        and sorted(held[name].shape) == shape
        and not gathered.untyped_storage().size()
    ]
    if names:
        yield f"a parameter was read after FSDP2 freed it: {' or '.join(names)}"
