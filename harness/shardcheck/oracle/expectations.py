"""What the reference's step says that each tensor should be, and how far it may be from that."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from shardcheck.oracle.compare import (
    MASKED,
    Expected,
    buffers_of,
    distance,
    largest,
    rounding,
    without_masks,
)
from shardcheck.oracle.passes import Spot
from shardcheck.oracle.reference import Reference, ReferenceStep, gradients_of, is_coarse
from shardcheck.oracle.scale import wrong_scale

Part = dict[str, Any]
"""One batch's host gradient, as it travels between ranks."""


@dataclass
class _Total:
    """The sum of the batches' parts, divided as the gradient should be."""

    values: torch.Tensor
    scale: float
    noise: float
    norm: float = 0.0
    native: torch.Tensor | None = None


class Expectations:
    """Those of one step."""

    def __init__(self, reference: Reference, step: ReferenceStep, dtype: torch.dtype) -> None:
        """`dtype` is the coarsest that the step used."""
        self._reference, self.step, self.dtype = reference, step, dtype
        self._exact, self._native = gradients_of(reference.exact), gradients_of(reference.native)
        self._totals: dict[str, _Total] = {}
        self.gradients: dict[str, Expected] = {}

    def _allowed(self, scale: float, noise: float, dtype: torch.dtype | None = None) -> float:
        dtype = dtype or self.dtype
        # Half precision's noise is large enough to be measured well, so it needs less margin.
        return rounding(dtype) * scale + (3 if dtype.itemsize < 4 else 8) * noise

    def part(self, name: str) -> Part | None:
        if (exact := self._exact.get(name)) is None:
            return None
        native = self._native.get(name, exact)
        part = {"values": exact, "scale": largest(exact), "noise": distance(exact, native)}
        if is_coarse(self.dtype):
            part |= {"norm": float(exact.norm()), "native": native}
        return part

    def add_up(
        self,
        parts_by_name: Iterable[tuple[str, list[Part | None]]],
        divide_by: Callable[[str], float],
        summed: int,
    ) -> None:
        """Set `gradients`. A batch that did not use a parameter adds zero. The parallel model adds
        `summed` terms."""
        for name, given in parts_by_name:
            if parts := list(filter(None, given)):
                wide, divisor = parts[0]["values"].dtype, divide_by(name)
                sums: Part = {
                    key: sum(_in(wide, part[key]) for part in parts) / divisor for key in parts[0]
                }
                self._totals[name] = _Total(**sums)
        self._exact.clear()
        self._reference.exact.zero_grad()
        totals = self._totals.values()
        top = max((total.scale for total in totals), default=0.0)
        # A gradient that is zero on paper, as a key's bias, holds only the rounding of others.
        vanishes = top * 100 * torch.finfo(self._reference.wide).eps
        # One run's noise on a few elements may be small by luck, so use at least the typical one.
        typical = statistics.median(
            [t.noise / t.scale for t in totals if t.scale > vanishes] or [0.0]
        )
        for name, total in self._totals.items():
            scale = max(1.0, summed**0.5 / 2) * (
                total.scale if total.scale > vanishes else top / 10
            )
            allowed = self._allowed(scale, max(total.noise, typical * total.scale))
            self.gradients[name] = Expected(total.values, allowed, self.dtype, must_be_finite=True)

    def forget_gradients(self) -> None:
        """They are as large as the model, and the optimizer's step needs the room."""
        for held in (self._native, self._totals, self.gradients):
            held.clear()
        self._reference.native.zero_grad()

    def wrong_scale(self, observed: dict[str, torch.Tensor]) -> str | None:
        """Finer dtypes show a wrong scale in each gradient."""
        totals = {name: self._totals[name] for name in observed if name in self._totals}
        native = {name: total.native for name, total in totals.items() if total.native is not None}
        if not native:
            return None
        # Where the ranks' gradients cancel, the rounding of their sum grows beside what is left.
        apart = sum(total.norm**2 for total in totals.values())
        together = sum(float(total.values.norm()) ** 2 for total in totals.values())
        reducing = torch.finfo(self.dtype).eps / 2 * (apart / together) ** 0.5 if together else 0.0
        return wrong_scale(observed, {n: t.values for n, t in totals.items()}, native, reducing)

    def loss(self, noise: float) -> Expected:
        exact = self.step.exact
        last = next(reversed(exact.activations.values()), exact.loss)
        # A loss near zero is a difference of larger terms, and carries their rounding.
        scale = max(largest(exact.loss), min(largest(last), MASKED) / 10)
        return Expected(exact.loss, self._allowed(scale, noise), self.dtype, must_be_finite=True)

    def activation(self, spot: Spot) -> tuple[Expected, torch.Tensor] | None:
        """The value, with masks zeroed, and where it is not a mask."""
        exact, native = (each.activations.get(spot) for each in (self.step.exact, self.step.native))
        if exact is None or native is None or exact.shape != native.shape:
            return None
        ordinary = exact.abs() < MASKED
        exact = exact.where(ordinary, 0)
        dtype = max(self._reference.dtype, native.dtype, key=rounding)
        allowed = self._allowed(largest(exact), distance(exact, native.where(ordinary, 0)), dtype)
        return Expected(exact, allowed, dtype), ordinary

    def buffers(self) -> dict[str, Expected]:
        natives = buffers_of(self._reference.native)
        expected = {}
        for name, exact in buffers_of(self._reference.exact).items():
            if name in natives and not exact.isnan().any():
                dtype = max(self._reference.dtype, natives[name].dtype, key=rounding)
                ordinary, native = without_masks(exact), without_masks(natives[name])
                allowed = self._allowed(largest(ordinary), distance(ordinary, native), dtype)
                share = rounding(dtype) if rounding(exact.dtype) else 0.0
                expected[name] = Expected(exact, allowed if share else 0, dtype, relative=share)
        return expected


def _in(dtype: torch.dtype, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
