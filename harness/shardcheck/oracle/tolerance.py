"""How far a value may be from the reference's: its dtype's rounding, and a rerun's noise.

The reference is run a second time, so that it rounds otherwise. How far it lies from the first is
what correct code shows on this very step.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from shardcheck.oracle.findings import Measure
from shardcheck.oracle.kinds import Kind

_LEAST_SLOPE = 0.01
_MOST_NOISE, _MOST_NOISE_IN_HALF = 0.05, 0.5
"""Rounding may move the gradients by at most this share of their size.

A ReLU or a router that flips on a rounding error stays below it.
"""
_WIDEST = 0.2
_MANTISSAS = {"float16": 10, "complex32": 10, "bfloat16": 7, "float8_e4": 3, "float8_e5": 2}


@cache
def rounding(dtype: object) -> float:
    """The error that correct code may show in a dtype, as a share of the largest element."""
    name = str(dtype).removeprefix("torch.")
    if bits := _MANTISSAS.get(name[:9]):
        return 2 * 2.0**-bits
    return {"float64": 1e-11, "complex128": 1e-11, "float32": 2e-5, "complex64": 2e-5}.get(name, 0)


def is_coarse(dtype: object) -> bool:
    return rounding(dtype) > rounding("float32")


def coarsest(*dtypes: object) -> str:
    return str(max(dtypes, key=rounding)).removeprefix("torch.")


def are_unequal(weights: Sequence[float], dtype: object) -> bool:
    return max(weights) - min(weights) > max(1e-3, rounding(dtype)) * max(weights)


def jitter_for(dtype: object) -> float:
    """Returns how much to disturb a rerun that has the reference's dtypes.

    It flips the ReLUs that rounding might.
    """
    return rounding(dtype) / 2 if is_coarse(dtype) else rounding("float32") / 5


def allow_for_noise(measures: Iterable[Measure], rerun: Iterable[Measure]) -> None:
    """`rerun` may hold several steps and runs. The worst counts, as a ReLU flips in only some."""
    shares: dict[tuple[str, str], float] = {}
    gradients, scalars = set(), set()
    for measure in rerun:
        if _size(measure) and measure.error < math.inf:
            key = measure.kind, measure.name
            shares[key] = max(shares.get(key, 0.0), measure.error / _size(measure))
            if measure.kind == Kind.GRADIENT and measure.scale > measure.allowed:
                gradients.add(key)
                scalars |= {key} if measure.is_scalar else set()
    # The noise on a few elements may be small by luck, so use at least the typical one.
    typical = statistics.median([shares[key] for key in gradients] or [0.0])
    # A scalar's gradient is a sum that mostly cancels, so it may be as noisy as any other scalar's.
    of_a_scalar = max([typical, *(shares[key] for key in scalars)])
    for measure in measures:
        noise = shares.get((measure.kind, measure.name), 0.0) * _size(measure)
        if measure.kind in (Kind.GRADIENT, Kind.CLIPPING_NORM):
            is_noisy = measure.is_scalar and measure.kind == Kind.GRADIENT
            noise = max(noise, (of_a_scalar if is_noisy else typical) * measure.scale)
        # Half precision's noise is large enough to be measured well, so it needs less margin.
        measure.allowed += (3 if is_coarse(measure.dtype) else 8) * noise


def too_wide(measures: Iterable[Measure]) -> float:
    """Returns a typical gradient's tolerance as a share of its size, if it could hide a fault."""
    gradients = [measure for measure in measures if measure.kind == Kind.GRADIENT]
    # Behind a layer that starts at zero, gradients vanish beside the others in any dtype.
    least = max((measure.scale for measure in gradients), default=0.0) / 1000
    shares = [m.allowed / m.scale for m in gradients if m.scale > least]
    typical = statistics.median(shares or [0.0])
    return typical if typical > _WIDEST else 0.0


def _size(measure: Measure) -> float:
    """A gradient that is zero on paper is all noise."""
    return max(measure.scale, measure.allowed)


def too_noisy(products: Sequence[float], dtype: object) -> float:
    """The share by which a rerun's gradients move, if as a tolerance it would let anything pass."""
    ee, _, eo, _, _, oo = products
    slope, scatter = _fit(ee, eo, oo)
    moved = math.hypot(slope - 1, scatter)
    return 0.0 if moved <= (_MOST_NOISE_IN_HALF if is_coarse(dtype) else _MOST_NOISE) else moved


def wrong_slope(products: Sequence[float], slack: float) -> float | None:
    """The factor by which all gradients are too large or too small, if they are.

    In half precision, single elements are several percent off even in correct code. Those errors
    point every way, so they cancel in a least-squares slope. A wrong scale stays.
    """
    ee, en, eo, nn, no, oo = products
    least = max(_LEAST_SLOPE, slack) * current().factor
    (slope, noise), (to_native, scatter) = _fit(ee, eo, oo), _fit(nn, no, oo)
    # Where the device rounds as the host does, it follows the native run closely.
    if abs(to_native - 1) > max(least, 2 * scatter):
        return to_native
    # Where it does not, it may stray as far as rounding does.
    stray = max(least, noise / 2, 2 * abs(_fit(ee, en, nn)[0] - 1))
    return slope if min(abs(slope - 1), abs(to_native - 1)) > stray else None


def _fit(xx: float, xy: float, yy: float) -> tuple[float, float]:
    """The slope of y over x, and the size of what is left, relative to x."""
    if not 0 < xx < math.inf:
        return 1.0, 0.0
    return xy / xx, math.sqrt(max(yy / xx - (xy / xx) ** 2, 0))


@dataclass
class Tolerance:
    """A factor on every tolerance for the length of a test, and what its comparisons showed."""

    factor: float = 1.0
    worst_error: float | None = None
    """Relative to the reference's largest element."""
    used: float | None = None
    """The largest error so far, as a share of what is allowed without the factor."""
    remarks: list[str] = field(default_factory=list)
    """What was not compared, or was changed in the program, as `heading: text`."""

    def note(self, measure: Measure) -> None:
        if measure.error < math.inf and measure.scale > measure.allowed > 0:
            self.worst_error = max(measure.error / measure.scale, self.worst_error or 0.0)
            self.used = max(measure.error / measure.allowed, self.used or 0.0)

    def remark(self, heading: str, text: str) -> None:
        if (remark := f"{heading}: {text}") not in self.remarks:
            self.remarks.append(remark)


_nested = [Tolerance()]


def current() -> Tolerance:
    return _nested[-1]


@contextmanager
def scaled(factor: float) -> Iterator[Tolerance]:
    """Scales the tolerance in a block, on all threads, since a hook may compare on autograd's."""
    _nested.append(Tolerance(factor))
    try:
        yield _nested[-1]
    finally:
        _nested.pop()
