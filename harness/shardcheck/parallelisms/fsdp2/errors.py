"""Which parameter is behind an error inside FSDP2, whose own message names none."""

import re
import traceback
from collections import Counter
from types import FrameType

import torch
from torch import nn

from shardcheck.compat import fsdp
from shardcheck.oracle.tensors import dtype_name, parameters_of


def facts_of_error(error: BaseException) -> dict[str, object]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = next(filter(None, map(fsdp.parameters_in_hand, reversed(frames))), [])
    odd = held if len(held) == 1 and _is_fsdps_own(frames) else [p for p in held if not p.numel()]
    if odd:
        return {"odd parameter": {"name": _name(odd[0], frames), "is": _describe(odd[0])}}
    if not re.search("dtype|scalar type|not implemented for", str(error), re.IGNORECASE):
        return {}
    trained = [p for p in held if p.requires_grad]
    held = trained if len({p.dtype for p in trained}) > 1 else held
    counts = Counter(p.dtype for p in held)
    examples = {p.dtype: p for p in sorted(held, key=lambda p: counts[p.dtype])}
    named = (f"{_name(p, frames)} is {dtype_name(dtype)}" for dtype, p in examples.items())
    return {"odd dtype": " and ".join(named)} if len(examples) > 1 else {}


def _is_fsdps_own(frames: list[FrameType]) -> bool:
    """Not the library's, which may refuse a collective whatever it carries."""
    return not frames[-1].f_code.co_filename.endswith("distributed_c10d.py")


def _name(parameter: torch.Tensor, frames: list[FrameType]) -> str:
    """Its longest, in any module that the callers have at hand."""
    modules = {v for f in frames for v in f.f_locals.values() if issubclass(type(v), nn.Module)}
    names = (n for m in modules for n, each in parameters_of(m).items() if each is parameter)
    return max(names, key=len, default="one")


def _describe(parameter: torch.Tensor) -> str:
    if parameter.layout != torch.strided:
        return "sparse"
    if not parameter.ndim:
        return "a scalar"
    if not parameter.is_contiguous():
        return f"not contiguous: its strides are {parameter.stride()}"
    empty = "" if parameter.numel() else "empty: "
    return f"{empty}{dtype_name(parameter.dtype)} of shape {tuple(parameter.shape)}"
