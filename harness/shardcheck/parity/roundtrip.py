"""A checkpoint round trip: the state dict holds the model's values, and loading restores them."""

import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected


def check_round_trip(model: nn.Module, reference: nn.Module) -> str | None:
    """`reference` holds the model's current values, whole."""
    expected = {n: v for n, v in reference.state_dict().items() if isinstance(v, torch.Tensor)}
    saved = model.state_dict()
    if problem := _differs(saved, expected, "in the state dict"):
        return problem
    copied = {n: v.clone() if isinstance(v, torch.Tensor) else v for n, v in saved.items()}
    for name, value in saved.items():
        if clean_name(name) in expected and type(shards.local(value)) is torch.Tensor:
            shards.local(value).data.zero_()
    model.load_state_dict(copied)
    return _differs(model.state_dict(), expected, "after loading the state dict")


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
