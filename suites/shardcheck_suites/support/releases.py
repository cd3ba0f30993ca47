"""What differs between torch releases: names, features, and bugs."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch.distributed import fsdp

from shardcheck_suites.support import internals

RELEASE = Version(torch.__version__).base_version
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
premul_sum: Any = dist.ReduceOp.PREMUL_SUM
if not callable(premul_sum):
    premul_sum = internals.old_premul_sum


def feature(name: str) -> pytest.MarkDecorator:
    """Skip where this torch has no such method of `FSDPModule`, function or class."""
    found = any(getattr(home, name, None) for home in (fsdp.FSDPModule, fsdp, internals))
    return pytest.mark.skipif(not found, reason=f"torch {RELEASE} has no {name}")


def option(function: Callable[..., Any], name: str) -> pytest.MarkDecorator:
    """Skip where this torch's function or class has no such argument."""
    return pytest.mark.skipif(
        name not in inspect.signature(function).parameters,
        reason=f"torch {RELEASE} has no {function.__name__}({name}=...)",
    )


def since(release: str, what: str) -> pytest.MarkDecorator:
    """Skip a behaviour that has no name to look for."""
    return pytest.mark.skipif(
        Version(RELEASE) < Version(release), reason=f"torch {RELEASE} has no {what}"
    )


# The releases that have each bug, and its cause. docs/torch-bugs.md has a reproduction of each.
BUGS: dict[str, tuple[str, str]] = {
    "compiled-autograd-root": (
        ">=2.8",
        "compiled autograd drops the callback that reduces the root",
    ),
    "reshard-on-a-slice": (">=2.8", "the slices of a mesh make different groups under one name"),
    "rank-branches": (">=2.8", "a unit reduces only what this rank used, so ranks pair up wrongly"),
    "view-changed": (">=2.8", "changing a view in place drops the backward hook on it"),
    "kept-tensor": (">=2.8", "only returned tensors get the backward hook"),
    "stale-root": (
        ">=2.8",
        "the root stays gathered after forward, and misses updates of its shards",
    ),
    "divided-twice": (
        ">=2.10",
        "with one shard and forced sum, the divide factor is applied twice",
    ),
    "local-infinity-norm": ("!=2.10.*", "item() of the infinity norm is the rank's own maximum"),
    "empty-infinity-norm": (">=2.8", "the infinity norm of an empty shard raises"),
    "optimizer-read-steps": (
        ">=2.8",
        "reading an unused optimizer's state takes a step to make it",
    ),
    "repeated-shards": (">=2.8", "on the host, DTensor does not offset the generator by shard"),
    "host-random-factory": (
        ">=2.8",
        "the factories need a generator tracker, which the host lacks",
    ),
    "padding-row": (">=2.8", "indexing a sharded weight makes a copy, and the copy is zeroed"),
    "gradient-penalty": (">=2.8", "the first backward frees parameters that the second needs"),
    "member-called-by-member": (">=2.8", "a list unit reshards when each member has run once"),
    "thawed-dtype": ("<2.14", "a unit's dtypes are read once, from what is trainable then"),
    "mixed-gradient-dtypes": (
        ">=2.8",
        "only gradients of earlier microbatches are in the reduce dtype",
    ),
    "inference-first": (">=2.8", "parameters gathered under inference_mode stay inference tensors"),
    "inference-one-shard": (
        ">=2.9",
        "the one-shard path reads an inference tensor's version counter",
    ),
    "empty-parameter": (">=2.8", "the reduce-scatter cannot pack a gradient with no elements"),
    "idle-unit-held-sync": (
        ">=2.8",
        "holding back a reduction reads a parameter that was never gathered",
    ),
    "columns-fewer-ranks": (">=2.8", "resharding to fewer ranks assumes that rows are split"),
    "fsdp1-aliased-state": (">=2.8", "on the host, gathered optimizer states share one buffer"),
    "split-backward-resharded": (
        ">=2.8",
        "the split backward looks for weights that are resharded",
    ),
    "frozen-first-stage": (
        ">=2.12",
        "the split backward finds weights by way of the input's gradient",
    ),
    "warm-up-race": (">=2.9,<2.14", "a middle stage warms up by receiving twice into one tensor"),
    "deferred-receives": (">=2.13", "receives are posted in another order than their sends"),
    "interleaved-ddp": (">=2.12", "DDP has miscounted its gradients when it rebuilds its buckets"),
    "inferred-statistics": (
        "<2.14",
        "shapes are inferred by a real forward, which updates buffers",
    ),
    "flattened-uneven-gather": (">=2.11", "nested shards are gathered as if they were one split"),
    "context-with-no-buffer": (">=2.9", "the device is read from the first buffer"),
    "sequence-parallel-thaws": (">=2.8", "the replicated parameter is made anew, trainable"),
    "empty-vocabulary-shard": (">=2.8", "masked tokens look up row 0, which an empty shard lacks"),
    "empty-class-shard": (
        ">=2.8",
        "a rank with no class skips the maximum, and gathers from nothing",
    ),
    "in-place-on-one-row": (">=2.12", "a dimension shorter than the mesh has no sharded strategy"),
    "empty-strided-shard": (">=2.10", "an empty shard of a shard is taken to hold a row"),
    "image-loss-order": (
        ">=2.8",
        "backward flattens the labels and the logits in different orders",
    ),
    "weighted-ignored-label": (">=2.8", "backward looks up the weight of the ignored label"),
    "padded-gradient-view": (">=2.8", "with its padding cut off, a gradient is not contiguous"),
    "norm-of-a-sum": ("!=2.10.*", "the norm's backward masks a pending sum in place"),
    "twice-split-draws": (
        ">=2.8",
        "the generator's offset allows for only one split of a dimension",
    ),
    "v-schedule-forward": (">=2.11", "with no backward, a stage is still asked for its gradient"),
    "quantization-on-gloo": (">=2.8", "the hooks expect NCCL's form of an all-gather's result"),
    "batched-powersgd": (">=2.8", "the hook passes a matrix where a batch of them is required"),
    "zero-group-generator": (">=2.8", "checking a group's parameters uses up their generator"),
    "zero-state-in-flight": (">=2.8", "nothing waits for the state's copy to the host"),
    "dataclass-cast": (">=2.8", "the cast rebuilds a dataclass, which runs its __init__ again"),
    "dataclass-hook": (">=2.12", "hooking an argument rebuilds its dataclass, and runs __init__"),
}

_OUT_OF_BOUNDS = ("empty-vocabulary-shard", "empty-class-shard", "weighted-ignored-label")
"""On CUDA these are device-side asserts, which may end a rank before it raises."""


def has_bug(name: str) -> bool:
    return RELEASE in SpecifierSet(BUGS[name][0])


def known_bug(
    name: str,
    raises: type[BaseException] | tuple[type[BaseException], ...] | None = AssertionError,
) -> pytest.MarkDecorator:
    """With `raises=None`, the harness's own verdict counts too, as for a mismatch."""
    reason = f"torch bug {name}: {BUGS[name][1]}"
    if name in _OUT_OF_BOUNDS and raises:
        raises = (*(raises if isinstance(raises, tuple) else [raises]), pytest.fail.Exception)
    return pytest.mark.xfail(has_bug(name), reason=reason, raises=raises, strict=True)
