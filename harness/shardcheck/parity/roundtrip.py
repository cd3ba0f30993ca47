"""A round trip through the state dict: it holds the model's values, and loading restores them."""

from typing import Any

import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle import shards
from shardcheck.oracle.tensors import Expected, parameters_of
from shardcheck.parity.parallel_model import ParallelModel

_LOADED = "after loading the state dict"


def check_round_trip(parallel: ParallelModel, reference: nn.Module) -> str | None:
    """`reference` holds the model's current values, whole."""
    model, buffers = parallel.model, parallel.buffers()
    kept_names = (
        parameters_of(model).keys() == parallel.layout.pieces.keys() == parallel.values.keys()
    )
    is_rekeyed = any(each.has_own_state_dict for each in parallel.parallelisms)
    if (
        is_rekeyed
        or model not in parallel.subject.modules()
        or not (parallel.is_declared and kept_names)
    ):
        return _of_parts(parallel)
    expected = {n: v for n, v in reference.state_dict().items() if isinstance(v, torch.Tensor)}
    # DDP's reference already has the buffers that the next forward will broadcast.
    expected |= {
        n: b.clone() for n, b in buffers.items() if n in expected and b.shape == expected[n].shape
    }
    saved = model.state_dict()
    if problem := _differs(saved, expected, "in the state dict"):
        return problem
    copied = _copied(saved)
    for name, value in saved.items():
        if clean_name(name) in expected and type(shards.local(value)) is torch.Tensor:
            shards.local(value).data.zero_()
    model.load_state_dict(copied)
    return _differs(model.state_dict(), expected, _LOADED)


def _of_parts(parallel: ParallelModel) -> str | None:
    """The state dict has keys and shapes of its own, so only loading it shows what it holds."""
    roots, layout = parallel.subject.roots, parallel.layout
    held = {name: layout.own(name, torch.detach) for name in layout.pieces}
    saved = [_copied(root.state_dict()) for root in roots]
    for parameter in layout.owners():
        shards.local(parameter).data.zero_()
    for root, state in zip(roots, saved, strict=True):
        root.load_state_dict(state)
    for name, parts in held.items():
        for before, after in zip(parts, layout.own(name, torch.detach), strict=True):
            whole = shards.assemble([before], layout.shapes[name])
            if problem := Expected(whole, 0.0, whole.dtype).mismatch(f"{name} {_LOADED}", after):
                return problem
    return None


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in state.items()}


def _differs(
    state: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], when: str
) -> str | None:
    values = {clean_name(name): value for name, value in state.items()}
    for name, wanted in expected.items():
        if name not in values or values[name].shape != wanted.shape:
            return f"{name} is missing {when}, or does not have the shape {tuple(wanted.shape)}"
        dtype = values[name].dtype
        exact = Expected(wanted.to(dtype), 0.0, dtype)
        problem = exact.mismatch(f"{name} {when}", shards.local_shard(values[name]))
        if problem and not wanted.isnan().any():
            return problem
    return None
