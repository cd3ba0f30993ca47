"""What can be wrong with the values that a model has once it is sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected
from shardcheck.protocol.wording import name_ranks

Tensors = dict[str, torch.Tensor]


@contextmanager
def fresh_memory_is_nan(wanted: bool) -> Iterator[None]:
    """So that what `to_empty` allocates, and nothing then fills, can be told."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or int(wanted))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def left_on_meta(kind: str, tensors: dict[Any, str]) -> Iterator[str]:
    for tensor, name in tensors.items():
        if tensor.is_meta:
            yield (
                f"the {kind} {name} was left on the meta device. Hint: in shard(), after "
                "sharding, call to_empty(device=...) and then give it its value."
            )


def never_initialised(values: Tensors) -> Iterator[str]:
    for name, tensor in values.items():
        is_integer = tensor.dtype is torch.int64  # Deterministic mode fills those with the largest.
        if (tensor == torch.iinfo(torch.int64).max if is_integer else tensor.isnan()).any():
            yield (
                f"{name} came from the meta device and was never given a value: to_empty() only "
                "allocates. Hint: initialise or load it; a state dict has no non-persistent buffer."
            )


def changed_buffers(built: Tensors, now: Tensors, modules: set[str]) -> Iterator[str]:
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
            yield (
                f"shard() lost what the constructor set: {problem}\nHint: to_empty() clears every "
                "buffer, and a state dict does not hold those with persistent=False. Set it again."
            )


def differing_initialisation(ranks: list[dict[str, str]]) -> str | None:
    """`ranks` holds a checksum of each parameter as each rank built it."""
    for rank, checksums in enumerate(ranks):
        for name in [*ranks[0], *checksums]:
            if checksums.get(name) != ranks[0].get(name):
                return (
                    f"initialisation differs between ranks: rank 0 and rank {rank} built different "
                    f"values for {name}, and shard() does not broadcast them. Hint: build the "
                    "model from one seed on every rank, or load one checkpoint."
                )
    return None


def repeating_shards(name: str, ranks: list[list[shards.LocalShard]]) -> str | None:
    """Of parts that their placements describe."""
    parts = [(rank, part) for rank, own in enumerate(ranks) for part in own if part["bounds"]]
    if any(part["values"].isnan().any() for _, part in parts):
        return None
    for (a, one), (b, other) in combinations(parts, 2):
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
