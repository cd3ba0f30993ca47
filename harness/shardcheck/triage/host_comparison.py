"""Whether a device's results are the host's, to within what rounding explains.

Results that equal the host's pass at once. Others are compared with float64, and may be off by
their dtype's rounding, by what the host is, and by what disturbing the inputs does.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from shardcheck.compat import torch_state
from shardcheck.oracle.tensors import MASKED, without_masks
from shardcheck.oracle.tolerance import coarsest, is_coarse, rounding
from shardcheck.triage import contracts
from shardcheck.triage.calls import HOST, OperatorCall, Results, dtype_name, relocated, widened

_MOST_TERMS, _DRAWS, _ENOUGH_FOR_A_SLOPE, _HUGE = 1024, 3, 16, 1e30


class CannotCompare(Exception):
    """The host cannot say what is right. The message says why."""


@dataclass
class Mismatch:
    """How a call went wrong, and the bounds that its reproduction must use."""

    text: str
    label: str = ""
    """The result that is wrong. Empty if the call raised."""
    rtol: float = 0.0
    atol: float = 0.0
    slope: float = 0.0
    """If not 0, no single element is wrong, and this is the share allowed for all together."""
    is_exact: bool = False
    """Whether it is the host's result in the same dtype that counts."""


def raised(error: Exception) -> Mismatch:
    return Mismatch(f"{type(error).__name__}: {error}".strip().partition("\n")[0])


class HostResult:
    """The host's answers to one call."""

    def __init__(self, call: OperatorCall) -> None:
        self.call = call
        if why := contracts.why_open(call):
            raise CannotCompare(why)
        try:
            self._native = self._run(call, is_wide=False)
        except Exception:
            raise CannotCompare("the host cannot run it") from None

    def _run(self, call: OperatorCall, is_wide: bool) -> Results:
        return contracts.settled(self.call, contracts.on_host(call, is_wide))

    def _widest(self, call: OperatorCall) -> Results:
        try:
            return self._run(call, is_wide=True)
        except Exception:  # A fused optimizer takes its steps in float32 only.
            return self._native

    @cached_property
    def _exact(self) -> Results:
        return self._widest(self.call)

    @cached_property
    def _dtype(self) -> str:
        dtypes = [each.dtype for each in (*self.call.tensors, *self._native.values())]
        name, device = self.call.name, self.call.device.type
        is_product = name.endswith(("mm", "mm_", "linear")) or contracts.is_attention(self.call)
        if (is_product or "conv" in name) and torch_state.uses_tf32(device, not is_product):
            dtypes += [torch.float16] if torch.float32 in dtypes else []
        return coarsest(*dtypes)

    @cached_property
    def _disturbed(self) -> list[Results]:
        generator, size = torch.Generator(HOST).manual_seed(0), rounding(self._dtype) / 4

        def disturb(flat: torch.Tensor, _: int) -> torch.Tensor:
            if not flat.is_floating_point():
                return flat
            signs = torch.empty(flat.shape, device=HOST).bernoulli_(generator=generator) * 2 - 1
            wide = flat.double()
            return wide.where(wide < -MASKED, wide + wide * signs * size)

        calls = (
            self.call.with_tensors(relocated(self.call.tensors, disturb)) for _ in range(_DRAWS)
        )
        return list(map(self._widest, calls))

    def mismatch(self, results: Results) -> Mismatch | None:
        results = contracts.settled(self.call, results)
        for label, native in self._native.items():
            if (got := results.get(label)) is None or _are_equal(got, native):
                continue
            # What is kept for backward has each device's own form.
            is_main = label in ("result", "result[0]") or not label.startswith("result")
            if is_main and (got.shape, got.dtype) != (native.shape, native.dtype):
                forms = [f"{dtype_name(each.dtype)} {tuple(each.shape)}" for each in (got, native)]
                return Mismatch(f"{label} is {forms[0]}, expected {forms[1]}", label, is_exact=True)
            if got.shape == native.shape and (found := self._compare(label, got, native)):
                return found
        return None

    def _compare(self, label: str, got: torch.Tensor, native: torch.Tensor) -> Mismatch | None:
        given = [each.double() for each in self.call.tensors if each.is_floating_point()]
        if not rounding(got.dtype):
            is_undefined = got.dtype != torch.bool and any(
                not (x.abs() < 2**31).all() for x in given
            )
            is_wrong = (got != native) & (got != self._exact[label])
            return None if is_undefined else _exactly(label, is_wrong, got, native)
        is_copy = self.call.name in contracts.COPIES
        is_rounded_twice = any(each.dtype == torch.float64 for each in self.call.tensors)
        got, native = _real(got), _real(native)
        if is_copy and not is_rounded_twice:
            return _exactly(label, (got != native) & ~native.isnan(), got, native)

        exact = _real(self._exact[label])
        is_plain = (exact.abs() < _HUGE) & (native.abs() < _HUGE)
        rtol, atol, slope = self._bounds(label, native, exact, is_plain)
        error, allowed = (got - exact).abs().nan_to_num(math.inf), atol + rtol * exact.abs()
        is_wrong = is_plain & (error > allowed)
        if torch.Tag.pointwise in self.call.op.tags:  # Elsewhere, the order of terms decides.
            is_wrong |= exact.isinf() & (got != exact)
        if is_wrong.any():
            worst = (error / allowed).nan_to_num(math.inf).where(is_wrong, 0)
            at = _position(worst)
            bounds = f"off by {error[at]:.2e}, and {self._dtype} allows {allowed[at]:.2e}"
            return Mismatch(
                f"{_worst(label, is_wrong, at, got, exact)}; {bounds}", label, rtol, atol
            )
        return self._scaled(label, got[is_plain], exact[is_plain], slope)

    def _scaled(
        self, label: str, got: torch.Tensor, exact: torch.Tensor, allowed: float
    ) -> Mismatch | None:
        """Finds a result that is off by a constant factor.

        In half precision, errors of rounding cancel over many elements. A wrong scale stays.
        """
        if not (is_coarse(self._dtype) and exact.any() and exact.equal(without_masks(exact))):
            return None
        factor = float(got @ exact / (exact @ exact))
        elements = 1 / float((exact / exact.norm()).pow(4).sum())  # Those that are large enough.
        allowed += 4 * float((got - factor * exact).norm() / exact.norm()) / math.sqrt(elements)
        if elements < _ENOUGH_FOR_A_SLOPE or abs(factor - 1) <= allowed:
            return None
        text = f"{label} is on the whole {factor:.3f} times the host's"
        return Mismatch(f"{text}, and {self._dtype} allows {allowed:.1%}", label, slope=allowed)

    def _bounds(
        self, label: str, native: torch.Tensor, exact: torch.Tensor, is_plain: torch.Tensor
    ) -> tuple[float, float, float]:
        """Returns an element's relative and absolute bounds, and the bound for all together."""
        rtol, tiny = rounding(self._dtype), torch.finfo(self._native[label].dtype).tiny
        if not is_plain.any():
            return rtol, tiny, 0.0
        others = [x for run in self._disturbed if (x := _real(run[label])).shape == exact.shape]
        noise = torch.stack([(each - exact)[is_plain].abs() for each in (native, *others)])
        noise, exact = noise.nan_to_num(0, 0).amax(0), exact[is_plain]
        values = without_masks(exact)
        typical, typical_noise = _rms(values), _rms(noise.where(values == exact, 0))
        atol = float((3 * noise - rtol * exact.abs()).clamp(min=0).max())
        if is_coarse(self._dtype) and torch.Tag.pointwise not in self.call.op.tags:
            # A device may keep its partial sums in half precision.
            lengths = [n for x in self.call.tensors for n in (*x.shape, x.numel() // len(exact))]
            atol = max(atol, 1.5 * math.sqrt(min(max([1, *lengths]), _MOST_TERMS)) * typical_noise)
        slope = 0.75 * rtol + 1.5 * typical_noise / (typical or 1)
        return rtol, atol + rtol / 2 * typical + tiny, slope


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return _bytes(a).equal(_bytes(b))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor).view(-1)
    return flat.view(torch.uint8)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    wide = tensor.to(widened(tensor.dtype))
    return torch.view_as_real(wide) if wide.is_complex() else wide.double()


def _rms(tensor: torch.Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def _position(scores: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(int, torch.unravel_index(scores.double().argmax(), scores.shape)))


def _worst(
    label: str, is_wrong: torch.Tensor, at: tuple[int, ...], got: torch.Tensor, wanted: torch.Tensor
) -> str:
    share = f"{int(is_wrong.sum()):,} of {is_wrong.numel():,} elements"
    values = f"got {got[at].item():.7g}, expected {wanted[at].item():.7g}"
    return f"{label} is wrong in {share}; at {list(at)}, {values}"


def _exactly(
    label: str, is_wrong: torch.Tensor, got: torch.Tensor, native: torch.Tensor
) -> Mismatch | None:
    if not is_wrong.any():
        return None
    text = _worst(label, is_wrong, _position(is_wrong), got, native)
    return Mismatch(f"{text}; no error is allowed", label, is_exact=True)
