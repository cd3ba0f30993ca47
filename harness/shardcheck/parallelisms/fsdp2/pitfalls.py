"""The known ways in which a model goes wrong under FSDP2, each with a hint.

Every function returns what it found, or None.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations, zip_longest
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import fsdp
from shardcheck.compat.fsdp import Unit
from shardcheck.compat.modules import clean_name
from shardcheck.compat.tensors import storage_id
from shardcheck.oracle import shards
from shardcheck.oracle.compare import ParityError, buffers_of, dtype_name, largest, parameters_of
from shardcheck.oracle.passes import title
from shardcheck.oracle.reference import ReferenceStep
from shardcheck.parallelisms.fsdp2.host import RoundedInput
from shardcheck.protocol.wording import name_ranks

UNREPLAYABLE = (
    "randomness that cannot be replayed: {}. Hint: draw with torch.rand, torch.randn or "
    "torch.nn.functional.dropout from torch's default generator, or pass the draws in the batch."
)


def nothing_sharded(units: list[Unit]) -> str | None:
    if any(unit.parameters for unit in units):
        return None
    return "nothing was sharded. Hint: have shard(model, mesh) call fully_shard(model, mesh=mesh)."


def left_on_meta(model: nn.Module) -> str | None:
    for kind, tensors in (("parameter", parameters_of(model)), ("buffer", buffers_of(model))):
        for name, tensor in tensors.items():
            if tensor.is_meta:
                return (
                    f"the {kind} {name} was left on the meta device. Hint: in shard(), after "
                    "fully_shard, call to_empty(device=...) and then give it its value."
                )
    return None


def never_initialised(values: dict[str, torch.Tensor]) -> str | None:
    for name, tensor in values.items():
        # That is what `to_empty` leaves in deterministic mode.
        unset = (
            tensor == torch.iinfo(torch.int64).max
            if tensor.dtype is torch.int64
            else tensor.isnan()
        )
        if unset.any():
            return (
                f"{name} came from the meta device and was never given a value: to_empty() only "
                "allocates. Hint: initialise or load it; a state dict has no non-persistent buffer."
            )
    return None


def tied_across_units(original: nn.Module, model: nn.Module) -> str | None:
    now = {clean_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
    first_names: dict[int, str] = {}
    for name, parameter in original.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if now.get(first) is not now.get(name):
            return (
                f"{first} and {name} are one tied weight, which sharding split in two: they are "
                "tied across units, or to_empty() came before fully_shard. Hint: put both modules "
                "in one unit, as in fully_shard([a, b]), or leave both to the unit around them."
            )
    return None


def mixed_dtypes(model: nn.Module, units: list[Unit]) -> str | None:
    parameters = parameters_of(model)
    for unit in units:
        held = (name for name in unit.parameters if name in parameters)
        examples = {parameters[n].dtype: n for n in held if parameters[n].requires_grad}
        if len(examples) > 1 and len(unit.groups) == 1:
            both = " and ".join(f"{n} is {dtype_name(dtype)}" for dtype, n in examples.items())
            return (
                f"{unit.name} holds trainable parameters of different dtypes: {both}. "
                "Hint: convert them to one dtype, or put them in separate units."
            )
    return None


def not_contiguous(model: nn.Module) -> str | None:
    names = [name for name, parameter in model.named_parameters() if not parameter.is_contiguous()]
    if not names:
        return None
    return f"{names[0]} is not contiguous, which FSDP2 refuses. Hint: call contiguous() on it."


def differing_initialisation(ranks: list[dict[str, str]]) -> str | None:
    """`ranks` holds a checksum of each parameter as each rank built it."""
    for rank, checksums in enumerate(ranks):
        for name in [*ranks[0], *checksums]:
            if checksums.get(name) != ranks[0].get(name):
                return (
                    f"initialisation differs between ranks: rank 0 and rank {rank} built different "
                    f"values for {name}, and FSDP2 does not broadcast them. Hint: build the model "
                    "from one seed on every rank, or load one checkpoint."
                )
    return None


def repeating_shards(ranks: list[dict[str, shards.LocalShard]]) -> str | None:
    for name in ranks[0]:
        for (a, one), (b, other) in combinations(enumerate(rank[name] for rank in ranks), 2):
            same = torch.equal(one["values"], other["values"])
            if one["bounds"] == other["bounds"] and not same:
                return (
                    f"initialisation differs between ranks: {name_ranks([a, b])} are replicas, but "
                    f"hold different values of {name}. Hint: seed them alike, or broadcast."
                )
            if one["bounds"] != other["bounds"] and same and one["values"].unique().numel() > 1:
                return (
                    f"initialisation repeats across shards: {name_ranks([a, b])} drew the same "
                    f"values for their parts of {name}. Hint: initialise the whole tensor and load "
                    "it, or give each shard its own seed."
                )
    return None


def uneven_use(units: list[Unit], ranks: list[dict[str, Any]]) -> str | None:
    """`ranks` holds each rank's `calls` and `gradients` in the unsharded model."""
    for unit in units:
        for module in unit.modules:
            users = [r for r, rank in enumerate(ranks) if module in rank["calls"]]
            if 0 < len(users) < len(ranks):
                return (
                    f"a branch that only some ranks use: the unit {title(module)} runs on "
                    f"{name_ranks(users)} only, so its collectives would hang or pair up with "
                    "another unit's. Hint: run it on every rank, or leave it to the unit around "
                    "it and call set_reduce_scatter_unused_params(True) there."
                )
    for r, rank in enumerate(ranks):
        for ours, theirs in zip_longest(ranks[0]["calls"], rank["calls"]):
            if ours != theirs:
                a, b = (title(name) if name is not None else "nothing" for name in (ours, theirs))
                return (
                    f"the ranks' collectives would serve different units: where rank 0 runs {a}, "
                    f"rank {r} runs {b}. Hint: run the units equally often, in one order."
                )
    for unit in units:
        for name in () if unit.setting("reduce_scatter_unused_params") else unit.parameters:
            users = [r for r, rank in enumerate(ranks) if name in rank["gradients"]]
            if 0 < len(users) < len(ranks):
                return (
                    f"a branch that only some ranks use: {name} gets a gradient on "
                    f"{name_ranks(users)} only, so the ranks would reduce different parameters of "
                    f"{unit.name}. Hint: call set_reduce_scatter_unused_params(True) on that unit "
                    "(torch 2.13), or use the parameter on every rank, times zero if need be."
                )
    return None


def crossed_collectives(ranks: list[dict[str, list[str]]]) -> str | None:
    """`ranks` holds, by group, what each of a rank's collectives was for."""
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


def inputs_changed_by_cast(
    inputs: list[RoundedInput], outcome: ReferenceStep, dtype: torch.dtype
) -> str | None:
    if not inputs:
        return None
    exact = outcome.exact.activations | {"the loss": outcome.exact.loss}
    native = outcome.native.activations | {"the loss": outcome.native.loss}
    drifts = [
        largest(native[name] - value) / largest(value)
        for name, value in exact.items()
        if name in native and native[name].shape == value.shape and 0 < largest(value) < 6e4
    ]
    for rounded in inputs:
        if max(drifts, default=0) > torch.finfo(dtype).eps * (4 if rounded.whole_numbers else 16):
            return (
                f"an input of {rounded.unit} is changed by the cast to {dtype_name(dtype)}: "
                f"{rounded.before:g} becomes {rounded.after:g}, and results move by "
                f"{max(drifts):.0%}. Hint: pass it as an integer, or use "
                "MixedPrecisionPolicy(cast_forward_inputs=False)."
            )
    return None


def containers_copied_by_cast(outcome: ReferenceStep) -> str | None:
    if not outcome.changed_by_casts:
        return None
    return (
        f"the mixed-precision cast changes {outcome.changed_by_casts} by more than rounding: it "
        "copies each list, dict and dataclass that a unit takes or returns, so layers that share "
        "one miss each other's changes. Hint: return what a layer adds, keep it in an object of "
        "another kind, or use MixedPrecisionPolicy(cast_forward_inputs=False)."
    )


def still_gathered(
    model: nn.Module, held: dict[str, nn.Parameter], units: list[Unit]
) -> str | None:
    now = parameters_of(model)
    for unit in units:
        for name in unit.parameters if unit.setting("reshard_after_backward") else ():
            if name in held and held[name].requires_grad and now.get(name) is not held[name]:
                return (
                    f"{name} is not sharded again after backward, so the next forward of "
                    f"{unit.name} would miss the optimizer's update. Either its backward hooks "
                    "never ran, or a forward came after them. Hint, for the latter: call reshard()."
                )
    return None


def gradient_hints(name: str, parameter: torch.Tensor, units: list[Unit]) -> list[str]:
    if not isinstance(parameter, DTensor):
        return [f"{name} is in no unit, so nothing averages its gradient. Hint: shard the root."]
    unit = next((unit for unit in units if name in unit.parameters), None)
    if unit and (factor := unit.setting("gradient_divide_factor")):
        return [f"{unit.name} has the divide factor {factor:g}; if that is meant, pass divide_by."]
    return []


def stale_hints(units: list[Unit]) -> list[str]:
    return [
        f"{unit.name} has set_reshard_after_backward(False), so it misses the optimizer's update "
        "unless reshard() is called."
        for unit in units
        if unit.setting("reshard_after_backward") is False
    ][:1]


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


def freed_by_shape(
    error: BaseException, held: dict[str, nn.Parameter], units: list[Unit]
) -> str | None:
    """torch's own message gives only a shape."""
    found = re.search(r"sizes \[([\d, ]*)\].*storage of size 0", str(error))
    if not found:
        return None
    shape = sorted(map(int, re.findall(r"\d+", found[1])))
    names = [
        f"{name} (unit {unit.name})"
        for unit in units
        for name, gathered in fsdp.gathered_parameters(unit)
        if name in held
        and sorted(held[name].shape) == shape
        and not gathered.untyped_storage().size()
    ]
    return f"a parameter was read after FSDP2 freed it: {' or '.join(names)}" if names else None
