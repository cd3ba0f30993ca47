"""Compares one rank's part of a tensor with the same part of a host reference."""

import cmath
import math
from dataclasses import dataclass

import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle import shards, tolerance

MASKED = 6e4
"""Larger activations are masks, whose value depends on the dtype."""
_MASK = -9e3
"""Masks are -1e4 or less, before rounding."""


class ParityError(AssertionError):
    """The sharded model does not compute what the unsharded one does."""

    __module__ = "shardcheck"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounding(dtype: torch.dtype) -> float:
    """The error that correct code may show in this dtype, relative to the largest element."""
    if not (dtype := dtype.to_real()).is_floating_point:
        return 0.0
    return {torch.float64: 1e-11, torch.float32: 2e-5}.get(dtype, 2 * torch.finfo(dtype).eps)


def largest(tensor: torch.Tensor) -> float:
    """Of the finite elements, so that an infinity never widens a tolerance."""
    sizes = tensor.abs() if tensor.is_complex() else tensor.double().abs()
    return float(sizes.nan_to_num_(0, 0).max()) if tensor.numel() else 0.0


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    a, b = (tensor if tensor.is_complex() else tensor.double() for tensor in (a, b))
    return largest(a - b)


def without_masks(tensor: torch.Tensor) -> torch.Tensor:
    """Zero the elements that stand for minus infinity, such as -1e9 among logits."""
    if not tensor.is_floating_point() or not (is_low := tensor.double() <= _MASK).any():
        return tensor
    rest = tensor.double().masked_fill(is_low, 0)
    return rest if largest(rest) * 100 <= -tensor.double()[is_low].max() else tensor


@dataclass
class Expected:
    """A whole tensor on the host, and how far from it an element may lie."""

    values: torch.Tensor
    allowed: float
    dtype: torch.dtype
    """The dtype that sets the tolerance, for the message."""
    must_be_finite: bool = False
    """Otherwise an infinity is right where the reference has the same one. NaN never is."""
    relative: float = 0.0
    """An element may also be off by this share of itself, as a mask is in another dtype."""

    def mismatch(self, what: str, shard: shards.LocalShard) -> str | None:
        """What is wrong with this part, if anything is."""
        got, held, whole = shard["values"], shard["bounds"], tuple(self.values.shape)
        if held is None:
            return None
        expected = shards.take(self.values, held)
        if got.shape != expected.shape and (got.numel() or expected.numel()):
            return (
                f"{what} has the shape {tuple(got.shape)} on this rank, "
                f"whose part of {whole} is {tuple(expected.shape)}"
            )
        if not got.numel():
            return None
        errors, factor = self._errors(got, expected), tolerance.current().factor
        worst, allowed = float(errors.max()), self.allowed * factor
        if worst < math.inf and (scale := largest(self.values)) > self.allowed > 0:
            tolerance.current().record(worst / scale, worst / self.allowed)
        if worst <= allowed:
            return None
        ours, theirs, worst_element = self._worst(errors, shard, expected)
        problem = "is wrong" if cmath.isfinite(ours) else "is not finite"
        if not cmath.isfinite(ours) and not cmath.isfinite(theirs):
            problem = "is not finite, in the unsharded model too,"
        lines = [
            f"{what} {problem} in {int((errors > allowed).sum())} of this rank's "
            f"{got.numel()} elements",
            f"  {worst_element}",
            f"  off by {worst:.2e}; {dtype_name(self.dtype)} allows {allowed:.2e}",
        ]
        if got.numel() > 1 and (ratio := self.ratio(shard)) not in (None, 1):
            lines.append(f"  every element is {ratio:.5g} times what it should be")
        return "\n".join(lines)

    def error(self, shard: shards.LocalShard) -> tuple[float, str]:
        """The largest in a part that is not empty, and which element has it."""
        expected = shards.take(self.values, shard["bounds"])
        errors = self._errors(shard["values"], expected)
        return float(errors.max()), self._worst(errors, shard, expected)[2]

    def _worst(
        self, errors: torch.Tensor, shard: shards.LocalShard, expected: torch.Tensor
    ) -> tuple[complex, complex, str]:
        place, whole = torch.unravel_index(errors.argmax(), errors.shape), self.values.shape
        ours, theirs = shard["values"][place].item(), expected[place].item()
        at = shards.whole_index(shard["bounds"], list(map(int, place)), whole)
        values = f"got {_shown(ours)}, expected {_shown(theirs)}"
        return ours, theirs, f"worst at {at} of {tuple(whole)}: {values}"

    def ratio(self, shard: shards.LocalShard) -> float | None:
        """The factor, if this part is a multiple of what it should be."""
        got, expected = _wide(shard["values"], shards.take(self.values, shard["bounds"]))
        if got.shape != expected.shape or not got.numel():
            return None
        ratio = float((got * expected.conj()).sum().real / expected.abs().square().sum())
        allowed = self.allowed * tolerance.current().factor * abs(ratio)
        return ratio if (got - ratio * expected).abs().max() <= allowed else None

    def _errors(self, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        wide, wide_expected = _wide(got, expected)
        errors = (wide - wide_expected).abs().nan_to_num_(math.inf, math.inf)
        if not self.must_be_finite:
            errors.masked_fill_(wide == wide_expected, 0)
        if self.relative:
            own = self.relative * wide_expected.abs().nan_to_num(0, 0)
            is_mask = own > self.allowed
            errors.masked_fill_(is_mask & (errors <= own * tolerance.current().factor), 0)
        if torch.int64 in (got.dtype, expected.dtype) and not wide.is_complex():
            # float64 counts exactly only to 2**53.
            errors.masked_fill_((errors == 0) & (got.long() != expected.long()), 1)
        return errors


def _wide(*tensors: torch.Tensor) -> list[torch.Tensor]:
    dtype = torch.complex128 if any(map(torch.is_complex, tensors)) else torch.float64
    return [tensor.to(dtype) for tensor in tensors]


def _shown(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.7g}"


def assert_matches(
    tensor: torch.Tensor, reference: torch.Tensor, what: str = "the tensor", *, exact: bool = False
) -> None:
    """This rank's part of `tensor`, a DTensor or not, equals that part of the whole `reference`.

    Equal means within the rounding of the tensor's dtype, or with `exact`, to the last digit.
    """
    __tracebackhide__ = True
    _assert_matches(tensor, reference, what, 0.0 if exact else rounding(tensor.dtype), False)


def _assert_matches(
    tensor: torch.Tensor, reference: torch.Tensor, what: str, share: float, must_be_finite: bool
) -> None:
    __tracebackhide__ = True
    if tensor.shape != reference.shape:
        raise ParityError(
            f"{what} has the shape {tuple(tensor.shape)}, not {tuple(reference.shape)}"
        )
    values = reference.detach().cpu()
    allowed = share * largest(without_masks(values))
    expected = Expected(values, allowed, tensor.dtype, must_be_finite, relative=share)
    if problem := expected.mismatch(what, shards.local_shard(tensor)):
        rank = (
            f"rank {torch.distributed.get_rank()}: " if torch.distributed.is_initialized() else ""
        )
        raise ParityError(rank + problem)


def assert_gradients_match(model: nn.Module, reference: nn.Module) -> None:
    """A sharded `model` has the gradients of its unsharded host `reference`, and no others."""
    __tracebackhide__ = True
    ours, theirs = (
        {name: p.grad for name, p in parameters_of(each).items() if p.grad is not None}
        for each in (model, reference)
    )
    if not theirs:
        raise ParityError("the reference has no gradients; run its backward first")
    for name in theirs | ours:
        if name not in ours and name not in parameters_of(model):
            raise ParityError(f"the model has no parameter {name}, unlike the reference")
        if name not in ours or name not in theirs:
            has = "a" if name in ours else "no"
            raise ParityError(f"{name} has {has} gradient, unlike the reference")
        share = rounding(ours[name].dtype)
        _assert_matches(ours[name], theirs[name], f"the gradient of {name}", share, True)


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    return {clean_name(name): parameter for name, parameter in model.named_parameters()}


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {clean_name(name): buffer for name, buffer in model.named_buffers()}
