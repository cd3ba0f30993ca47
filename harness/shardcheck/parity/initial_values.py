"""What can be wrong with the values that a model has once it is sharded."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.tensors import Expected
from shardcheck.protocol.wording import name_ranks

Tensors = dict[str, torch.Tensor]


def left_on_meta(kind: str, tensors: dict[Any, str]) -> Iterator[Difference]:
    for tensor, name in tensors.items():
        if tensor.is_meta:
            yield Difference(Kind.LEFT_ON_META, f"the {kind} {name} was left on the meta device")


def never_initialised(values: Tensors) -> Iterator[Difference]:
    for name, tensor in values.items():
        is_integer = tensor.dtype is torch.int64  # Deterministic mode fills those with the largest.
        if (tensor == torch.iinfo(torch.int64).max if is_integer else tensor.isnan()).any():
            text = f"{name} came from the meta device and was never given a value"
            yield Difference(Kind.NEVER_INITIALISED, f"{text}: to_empty() only allocates")


def changed_buffers(built: Tensors, now: Tensors, modules: set[str]) -> Iterator[Difference]:
    """The reference starts from the sharded model's buffers, so it would share the fault."""
    for name, wanted in built.items():
        if wanted.is_meta or wanted.isnan().any() or name.rpartition(".")[0] not in modules:
            continue
        problem = None if name in now else f"the buffer {name} is gone"
        if name in now and now[name].shape == wanted.shape:  # Tensor parallelism may slice one.
            dtype = now[name].dtype
            expected = Expected(wanted.detach().cpu().to(dtype), 0.0, dtype)
            problem = expected.mismatch(f"the buffer {name}", shards.local_shard(now[name]))
        if problem:
            yield Difference(Kind.LOST_BUFFER, f"shard() lost what the constructor set: {problem}")


def differing_initialisation(ranks: list[dict[str, str]]) -> Difference | None:
    """`ranks` holds a checksum of each parameter as each rank built it."""
    for rank, checksums in enumerate(ranks):
        for name in [*ranks[0], *checksums]:
            if checksums.get(name) != ranks[0].get(name):
                text = (
                    f"initialisation differs between ranks: rank 0 and rank {rank} built different "
                    f"values for {name}, and shard() does not broadcast them"
                )
                return Difference(Kind.BUILT_APART, text)
    return None


def repeating_shards(name: str, ranks: list[list[shards.LocalShard]]) -> Iterator[Difference]:
    """Yields a difference if shards of one parameter, on different ranks, have the same values."""
    parts = [(rank, part) for rank, own in enumerate(ranks) for part in own if part["bounds"]]
    if any(part["values"].isnan().any() for _, part in parts):
        return
    for (a, one), (b, other) in combinations(parts, 2):
        same, who = torch.equal(one["values"], other["values"]), name_ranks([a, b])
        if one["bounds"] == other["bounds"] and not same:
            text = f"{who} are replicas, but hold different values of {name}"
            yield Difference(
                Kind.REPLICAS_INITIALISED_APART, f"initialisation differs between ranks: {text}"
            )
        if one["bounds"] != other["bounds"] and same and one["values"].unique().numel() > 1:
            text = f"{who} drew the same values for their parts of {name}"
            yield Difference(
                Kind.SHARDS_INITIALISED_ALIKE, f"initialisation repeats across shards: {text}"
            )
