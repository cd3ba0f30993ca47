"""Measures one rank's part of a tensor against the same part of a host reference."""

import cmath
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy
import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle import shards, tolerance
from shardcheck.oracle.findings import Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.tolerance import rounding

MASKED = 6e4
"""Larger activations are masks, whose value depends on the dtype."""
_MASK = -9e3
"""Masks are -1e4 or less, before rounding."""
_SAMPLE = 32
_PLAIN_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class ParityError(AssertionError):
    """The sharded model does not compute what the unsharded one does."""

    __module__ = "shardcheck"


class NotChecked(ParityError):
    """The check could not tell whether it does."""

    __module__ = "shardcheck"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def extreme(tensor: torch.Tensor) -> float:
    """The largest size of an element. Not finite if any is not, or the dtype is an unusual one."""
    if tensor.dtype not in _PLAIN_FLOATS or not tensor.numel():
        return math.nan
    low, high = map(float, tensor.aminmax())
    return max(-low, high)


def largest(tensor: torch.Tensor) -> float:
    """Returns the largest finite magnitude, so that an infinity never widens a tolerance."""
    if not tensor.numel():
        return 0.0
    if math.isfinite(size := extreme(tensor)):
        return size
    return float(_wide(tensor)[0].abs().nan_to_num_(0, 0).max())


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return largest(torch.sub(*_wide(a, b)))


def checksum(*tensors: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = shards.local_shard(tensor.to_dense())["values"]
        digest.update(values.reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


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
    dtype: object
    """The one that sets the tolerance."""
    must_be_finite: bool = False
    """If false, an infinity is right where the reference has the same one. NaN never is."""
    relative: float = 0.0
    """An element may also be off by this share of itself, as a mask is in another dtype."""
    scale: float | None = None
    """The size of the reference's tensor, which by default is that of its largest element."""

    def mismatch(self, what: str, shard: shards.LocalShard) -> str | None:
        """What is wrong with this part, if anything is."""
        if measure := self.measure(Kind.TENSOR, what, shard):
            tolerance.current().note(measure)
            measure.allowed *= tolerance.current().factor
        return str(measure) if measure and measure.is_wrong else None

    def measure(self, kind: Kind, name: str, shard: shards.LocalShard) -> Measure | None:
        """Measures a rank's part against the reference. Returns None if it holds no element."""
        got, held, whole = shard["values"], shard["bounds"], tuple(self.values.shape)
        expected = got if held is None else shards.take(self.values, held)
        if held is None or not (got.numel() or expected.numel()):
            return None
        scale = largest(self.values) if self.scale is None else self.scale
        found = Measure(kind, name, math.inf, self.allowed, scale, dtype_name(self.dtype))
        found.part = f"{held.shape} {held.sum()}" if isinstance(held, torch.Tensor) else str(held)
        found.is_scalar = self.values.numel() == 1
        if got.shape != expected.shape:
            found.problem = (
                f"has the shape {tuple(got.shape)} on this rank, "
                f"whose part of {whole} is {tuple(expected.shape)}"
            )
            return found
        is_plain = got.dtype in _PLAIN_FLOATS and expected.dtype in _PLAIN_FLOATS
        found.error = extreme(got - expected) if is_plain else math.nan
        if not found.error <= self.allowed * tolerance.current().factor:
            self._look_closely(found, shard, expected)
        return found

    def _look_closely(
        self, found: Measure, shard: shards.LocalShard, expected: torch.Tensor
    ) -> None:
        got, whole = shard["values"], self.values.shape
        errors = self._errors(got, expected)
        found.error, allowed = float(errors.max()), self.allowed * tolerance.current().factor
        if found.error <= allowed:
            return

        def element(flat: int) -> list:
            place = [int(at) for at in numpy.unravel_index(flat, got.shape)]
            at = shards.whole_index(shard["bounds"], place, whole)
            return [at, got[tuple(place)].item(), expected[tuple(place)].item()]

        at, ours, theirs = element(int(errors.argmax()))
        problem = "is wrong" if cmath.isfinite(ours) else "is not finite"
        if not cmath.isfinite(ours) and not cmath.isfinite(theirs):
            problem = "is not finite, in the unsharded model too,"
        values = f"got {_shown(ours)}, expected {_shown(theirs)}"
        found.problem = f"{problem.rstrip(',')}: {values}"
        if whole:
            found.problem = (
                f"{problem} in {int((errors > allowed).sum())} of this rank's {got.numel()} "
                f"elements\n  worst at {at} of {tuple(whole)}: {values}"
            )
        got, expected = _wide(got, expected)
        sizes = expected.abs().nan_to_num_(0, 0).flatten()
        sample = map(element, sizes.topk(min(_SAMPLE, len(sizes))).indices.tolist())
        found.sample = [[at, ours.real, theirs.real] for at, ours, theirs in sample]
        found.ratio = ratio(got, expected, allowed)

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


def ratio(got: torch.Tensor, expected: torch.Tensor, allowed: float) -> float | None:
    """The factor, if one tensor is a multiple of the other."""
    factor = float((got * expected.conj()).sum().real / expected.abs().square().sum())
    allowed = max(2 * allowed * abs(factor), distance(got, expected) / 100)
    is_a_multiple = (got - factor * expected).abs().max() <= allowed
    return factor if is_a_multiple and abs(factor - 1) > 1e-5 else None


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
    ours, theirs = gradients_of(model), gradients_of(reference)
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


def gradients_of(model: nn.Module) -> dict[str, torch.Tensor]:
    found = {name: p.grad for name, p in parameters_of(model).items() if p.grad is not None}
    return {name: g.to_dense() if g.is_sparse else g for name, g in found.items()}


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {clean_name(name): buffer for name, buffer in model.named_buffers()}


@contextmanager
def fresh_memory_is_nan(wanted: bool) -> Iterator[None]:
    """Fills new memory with NaN, which shows what `to_empty` allocates and nothing then sets."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode or int(wanted))
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
