"""Compares one rank's part of a tensor with the same part of a host reference."""

from dataclasses import dataclass

import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle import shards, tolerance


class ParityError(AssertionError):
    """The sharded model does not compute what the unsharded one does."""

    __module__ = "shardcheck"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def rounding(dtype: torch.dtype) -> float:
    """The error that correct code may show in this dtype, relative to the largest element."""
    if not dtype.is_floating_point:
        return 0.0
    return {torch.float64: 1e-11, torch.float32: 2e-5}.get(dtype, 2 * torch.finfo(dtype).eps)


def largest(tensor: torch.Tensor) -> float:
    sizes = tensor.abs() if tensor.is_complex() else tensor.double().abs()
    return float(sizes.max()) if tensor.numel() else 0.0


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """Zero where it is not finite, so that an overflow never widens a tolerance."""
    a, b = (tensor if tensor.is_complex() else tensor.double() for tensor in (a, b))
    return largest((a - b).nan_to_num(0, 0, 0))


@dataclass
class Expected:
    """A whole tensor on the host, and how far from it an element may lie."""

    values: torch.Tensor
    allowed: float
    dtype: torch.dtype
    """The dtype that sets the tolerance, for the message."""

    def mismatch(self, what: str, part: shards.LocalShard) -> str | None:
        """What is wrong with this part, if anything is."""
        got, spans = part["values"], part["bounds"]
        expected = self.values[shards.region(spans)]
        whole = tuple(self.values.shape)
        if got.shape != expected.shape and (got.numel() or expected.numel()):
            return (
                f"{what} has the shape {tuple(got.shape)} on this rank, "
                f"whose part of {whole} is {tuple(expected.shape)}"
            )
        if not got.numel():
            return None
        wide = torch.complex128 if got.is_complex() else torch.float64
        got, expected = got.to(wide), expected.to(wide)
        errors = (got - expected).abs()
        worst, allowed = float(errors.max()), self.allowed * tolerance.current().factor
        if worst < float("inf") and (scale := largest(self.values)) > self.allowed > 0:
            tolerance.current().record(worst / scale, worst / self.allowed)
        if worst <= allowed:
            return None
        wrong = ~(errors <= allowed)
        place = torch.unravel_index(errors.nan_to_num(float("inf")).argmax(), got.shape)
        index = [int(offset) + span[0] for offset, span in zip(place, spans, strict=True)]
        problem = "is wrong" if worst < float("inf") else "is not finite"
        if not expected.isfinite().all():
            problem = "is not finite, in the unsharded model too,"
        lines = [
            f"{what} {problem} in {int(wrong.sum())} of this rank's {got.numel()} elements",
            f"  worst at {index} of {whole}: got {got[place].item():.7g}, "
            f"expected {expected[place].item():.7g}",
            f"  off by {worst:.2e}; {dtype_name(self.dtype)} allows {allowed:.2e}",
        ]
        ratio = float((got * expected).sum().real / (expected * expected).sum().real)
        if got.numel() > 1 and largest(got - ratio * expected) <= allowed * abs(ratio):
            lines.append(f"  every element is {ratio:.5g} times what it should be")
        return "\n".join(lines)


def assert_matches(
    tensor: torch.Tensor, reference: torch.Tensor, what: str = "the tensor", *, exact: bool = False
) -> None:
    """This rank's part of `tensor`, a DTensor or not, equals that part of the whole `reference`.

    Equal means within the rounding of the tensor's dtype, or with `exact`, bit for bit.
    """
    __tracebackhide__ = True
    if tensor.shape != reference.shape:
        raise ParityError(
            f"{what} has the shape {tuple(tensor.shape)}, not {tuple(reference.shape)}"
        )
    values = reference.detach().cpu()
    allowed = 0.0 if exact else rounding(tensor.dtype) * largest(values)
    if problem := Expected(values, allowed, tensor.dtype).mismatch(
        what, shards.local_shard(tensor)
    ):
        rank = (
            f"rank {torch.distributed.get_rank()}: " if torch.distributed.is_initialized() else ""
        )
        raise ParityError(rank + problem)


def assert_gradients_match(model: nn.Module, reference: nn.Module) -> None:
    """Each gradient of a sharded `model` matches that of its unsharded host `reference`."""
    __tracebackhide__ = True
    expected = dict(reference.named_parameters())
    if all(parameter.grad is None for parameter in expected.values()):
        raise ParityError("the reference has no gradients; run its backward first")
    for name, parameter in parameters_of(model).items():
        wanted = expected[name].grad
        if (wanted is None) != (parameter.grad is None):
            raise ParityError(
                f"{name} has {'a' if wanted is None else 'no'} gradient, unlike the reference"
            )
        if wanted is not None and parameter.grad is not None:
            assert_matches(parameter.grad, wanted, f"the gradient of {name}")


def parameters_of(model: nn.Module) -> dict[str, nn.Parameter]:
    return {clean_name(name): parameter for name, parameter in model.named_parameters()}


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {clean_name(name): buffer for name, buffer in model.named_buffers()}
