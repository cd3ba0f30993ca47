"""Which parameter is behind an error inside FSDP2, whose own message names none."""

import re
import traceback
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardcheck.compat import fsdp
from shardcheck.compat.modules import clean_name
from shardcheck.oracle.kinds import Fact
from shardcheck.oracle.tensors import dtype_name, parameters_of


def facts_of_error(error: BaseException) -> dict[Fact, Any]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = next(filter(None, map(fsdp.parameters_in_hand, reversed(frames))), {})
    names = {p: clean_name(name) or _name(p, frames) for p, name in held.items()}
    is_alone = len(held) == 1 and not frames[-1].f_code.co_filename.endswith("distributed_c10d.py")
    if odd := [p for p in held if is_alone or not p.numel()]:
        return {Fact.ODD_PARAMETER: {"name": names[odd[0]], "is": _describe(odd[0])}}
    if not re.search("dtype|scalar type|not implemented for", str(error), re.IGNORECASE):
        return {}
    trained = [p for p in held if p.requires_grad]
    suspects = trained if len({p.dtype for p in trained}) > 1 else list(held)
    counts = Counter(p.dtype for p in suspects)
    examples = {p.dtype: names[p] for p in sorted(suspects, key=lambda p: counts[p.dtype])}
    named = (f"{name} is {dtype_name(dtype)}" for dtype, name in examples.items())
    return {Fact.ODD_DTYPE: " and ".join(named)} if len(examples) > 1 else {}


def _name(parameter: torch.Tensor, frames: list[FrameType]) -> str:
    """Returns a parameter's longest name in any module that the calling frames have at hand."""
    modules = {v for f in frames for v in f.f_locals.values() if issubclass(type(v), nn.Module)}
    names = (n for m in modules for n, each in parameters_of(m).items() if each is parameter)
    return max(names, key=len, default="a parameter")


def _describe(parameter: torch.Tensor) -> str:
    if parameter.layout != torch.strided:
        return "sparse"
    if not parameter.ndim:
        return "a scalar"
    if not parameter.is_contiguous():
        return f"not contiguous: its strides are {parameter.stride()}"
    empty = "" if parameter.numel() else "empty: "
    return f"{empty}{dtype_name(parameter.dtype)} of shape {tuple(parameter.shape)}"
