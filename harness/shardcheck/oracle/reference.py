"""The unsharded model on the host: once in float64 for the truth, once in its own dtypes.

How far the second lies from the first is the rounding that correct code shows on this very step.
"""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from shardcheck.oracle import randomness
from shardcheck.oracle.compare import (
    Expected,
    buffers_of,
    distance,
    dtype_name,
    largest,
    parameters_of,
    rounding,
    without_masks,
)
from shardcheck.oracle.copies import ModelCopies
from shardcheck.oracle.passes import Loss, Pass, copy_batch, run_on_host
from shardcheck.oracle.scale import relative_distance, wrong_scale

_MASKED = 6e4
"""Larger activations are masks, whose value depends on the dtype."""
_MOST_NOISE, _MOST_NOISE_IN_HALF = 0.05, 0.5
"""Of the gradients' size. A ReLU or a router that flips on a rounding error stays below these."""


class Parallelism(Protocol):
    """What the reference must know of the way in which a model was parallelised."""

    @property
    def modules(self) -> list[str]:
        """Those whose inputs and outputs are compared."""

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those to which it casts."""

    def add_methods(self, model: nn.Module) -> None:
        """Give a host copy whatever a loss may call on the parallel model."""

    def add_casts(self, model: nn.Module, rounds: bool = True) -> None:
        """Make a host copy cast as the parallel model does, or do all of that but the rounding."""

    def find_hints(self, model: nn.Module, hints: list[str]) -> AbstractContextManager[None]:
        """Watch a pass of a host copy, and add to `hints` what could go wrong in parallel."""


@dataclass
class ReferenceStep:
    """The references' pass over this rank's batch."""

    exact: Pass
    native: Pass
    gradients: dict[str, dict[str, Any]]
    """For each parameter that got one: its `values`, its `scale` and the native run's `noise`.
    In half precision, also the `native` run's values."""
    is_random: bool
    unreplayable: str = ""
    """Why two copies would not draw the same numbers."""
    hints: list[str] = field(default_factory=list)
    changed_by_casts: str = ""
    """The first result that casting changes otherwise than by rounding."""
    noise: float = 0.0
    """How far the native run's gradients are from the exact ones, over all of them together."""


class Reference:
    """The host's copies of the model, and what they expect of each step."""

    def __init__(
        self, copies: ModelCopies, sharded: nn.Module, parallelism: Parallelism, loss: Loss
    ) -> None:
        self._copies, self._parallelism, self._loss = copies, parallelism, loss
        self._like = parameters_of(sharded) | buffers_of(sharded)
        self._wide = torch.float64
        self._loaded: dict[str, torch.Tensor] = {}
        self.exact = self._plain().double()  # Not `to`, which would make complex buffers real.
        self._native = self._cast_as_sharded()
        self._replica: nn.Module | None = self._cast_as_sharded()
        dtypes = [t.dtype for t in parameters_of(sharded).values() if t.requires_grad]
        self.dtype = max([*dtypes, *parallelism.dtypes], key=rounding, default=torch.float32)
        """The coarsest dtype in play."""
        self.is_coarse = rounding(self.dtype) > rounding(torch.float32)

    def _plain(self) -> nn.Module:
        """A host copy, frozen and converted as the `shard` function left the sharded one."""
        model = self._copies.make_on_host()
        for name, tensor in (parameters_of(model) | buffers_of(model)).items():
            if (like := self._like.get(name)) is not None:
                tensor.data = tensor.data.to(like.dtype)
                tensor.requires_grad_(like.requires_grad)
        self._parallelism.add_methods(model)
        return model

    def _cast_as_sharded(self) -> nn.Module:
        model = self._plain()
        self._parallelism.add_casts(model)
        return model

    def load(self, values: dict[str, torch.Tensor]) -> None:
        """Start the next step from the sharded model's own parameters and buffers."""
        self._loaded = values
        for model in (self.exact, self._native, self._replica):
            if model is not None:
                _load(model, values)

    def run(self, batch: Any, seed: int) -> ReferenceStep:
        native, is_random = self._pass(self._native, batch, seed)
        after_native = torch.get_rng_state()
        exact = self._exact_pass(batch, seed)
        outcome = ReferenceStep(exact, native, {}, is_random)
        if not torch.equal(after_native, torch.get_rng_state()):  # It would pass for rounding.
            outcome.unreplayable = "what the model draws depends on its dtype"
        natives = parameters_of(self._native)
        for name, parameter in parameters_of(self.exact).items():
            if (gradient := parameter.grad) is not None:
                gradient, other = gradient.to_dense(), natives[name].grad
                other = gradient if other is None else other.to_dense()
                outcome.gradients[name] = {
                    "values": gradient,
                    "scale": largest(gradient),
                    "noise": distance(gradient, other),
                } | ({"native": other} if self.is_coarse else {})
        outcome.noise = relative_distance(_gradients(self._native), _gradients(self.exact))
        if self._replica is not None:
            self._study(self._replica, batch, seed, outcome)
            self._replica = None
        return outcome

    def _exact_pass(self, batch: Any, seed: int) -> Pass:
        try:
            return self._pass(self.exact, batch, seed, self._wide)[0]
        except (RuntimeError, TypeError):
            if self._wide == torch.float32:
                raise
            self._wide = torch.float32  # The model insists on float32 somewhere.
            self.exact.float()
            with torch.no_grad():
                for name, buffer in buffers_of(self.exact).items():
                    if name in self._like:
                        buffer.copy_(self._like[name].cpu())
            return self._exact_pass(batch, seed)

    def _study(self, replica: nn.Module, batch: Any, seed: int, outcome: ReferenceStep) -> None:
        """Run the first step once more: does it repeat, and what could go wrong in parallel?"""
        watch = partial(self._parallelism.find_hints, replica, outcome.hints)
        again, _ = self._pass(replica, batch, seed, watch=watch)
        drift = distance(again.loss, outcome.native.loss)
        if drift > rounding(torch.float32) / 100 * largest(again.loss):
            outcome.unreplayable = "two runs from one seed give different losses"
        elif self._parallelism.dtypes:
            outcome.changed_by_casts = self._changed_by_casts(batch, seed, outcome.exact)

    def _changed_by_casts(self, batch: Any, seed: int, exact: Pass) -> str:
        """Such a change would be in the native run too, and pass for its rounding."""
        model = self._plain().double() if self._wide == torch.float64 else self._plain().float()
        self._parallelism.add_casts(model, rounds=False)
        _load(model, self._loaded)
        seen, _ = self._pass(model, batch, seed, self._wide)
        ours, theirs = (
            each.activations
            | {"the loss": each.loss}
            | {f"the gradient of {name}": value for name, value in _gradients(copy).items()}
            for each, copy in ((seen, model), (exact, self.exact))
        )
        for name, value in theirs.items():
            if name in ours and ours[name].shape == value.shape:
                allowed = rounding(torch.float32) * largest(value)
                if distance(ours[name], value) > allowed + 1e-12:
                    return name
            elif name.startswith("the "):  # What is passed along may differ and never be read.
                return name
        return ""

    def _pass(
        self,
        model: nn.Module,
        batch: Any,
        seed: int,
        floats: torch.dtype | None = None,
        watch: Callable[[], Any] = nullcontext,
    ) -> tuple[Pass, bool]:
        randomness.seed_host(seed)
        before = torch.get_rng_state()
        with randomness.drawn_on_the_host() as used, watch():
            seen = run_on_host(
                model, self._loss, copy_batch(batch, "cpu", floats), self._parallelism.modules
            )
        return seen, bool(used) or not torch.equal(before, torch.get_rng_state())

    def _allowed(self, scale: float, noise: float, dtype: torch.dtype | None = None) -> float:
        dtype = dtype or self.dtype
        # Half precision's noise is large enough to be measured well, so it needs less margin.
        return rounding(dtype) * scale + (3 if dtype.itemsize < 4 else 8) * noise

    def expected_gradients(
        self, ranks: list[dict[str, dict[str, Any]]], divide_by: Callable[[str], float]
    ) -> dict[str, Expected]:
        """Add up the ranks' host gradients. A rank that did not use a parameter adds zero."""
        totals: dict[str, list[Any]] = {}
        for name in parameters_of(self.exact):
            if parts := [rank[name] for rank in ranks if name in rank]:
                totals[name] = [
                    sum(part[key] for part in parts) / divide_by(name)
                    for key in ("values", "scale", "noise")
                ]
        top = max((scale for _, scale, _ in totals.values()), default=0.0)
        # A gradient that is zero on paper, as a key's bias, holds only the rounding of others.
        vanishes = top * 100 * torch.finfo(self._wide).eps
        # One run's noise on a few elements may be small by luck, so use at least the typical one.
        typical = statistics.median([n / s for _, s, n in totals.values() if s > vanishes] or [0.0])
        summing = max(1.0, len(ranks) ** 0.5 / 2)
        return {
            name: Expected(
                values,
                self._allowed(
                    summing * (scale if scale > vanishes else top / 10), max(noise, typical * scale)
                ),
                self.dtype,
                must_be_finite=True,
            )
            for name, (values, scale, noise) in totals.items()
        }

    def wrong_scale(
        self,
        observed: dict[str, torch.Tensor],
        ranks: list[dict[str, dict[str, Any]]],
        divide_by: Callable[[str], float],
    ) -> str | None:
        """Finer dtypes show a wrong scale in each gradient."""
        if not self.is_coarse:
            return None
        exact, native, apart = {}, {}, 0.0
        for name in observed:
            if parts := [rank[name] for rank in ranks if name in rank]:
                values, natives = (
                    torch.stack([part[key] for part in parts]).to(parts[0]["values"].dtype)
                    / divide_by(name)
                    for key in ("values", "native")
                )
                exact[name], native[name] = values.sum(0), natives.sum(0)
                apart += sum(float(own.norm()) for own in values) ** 2
        # Where the ranks' gradients cancel, the rounding of their sum grows beside what is left.
        together = sum(float(values.norm()) ** 2 for values in exact.values())
        reducing = torch.finfo(self.dtype).eps / 2 * (apart / together) ** 0.5 if together else 0.0
        return wrong_scale(observed, exact, native, reducing)

    def unexplained_noise(self, outcome: ReferenceStep) -> str | None:
        """A tolerance taken from such a run would let anything pass."""
        if outcome.noise <= (_MOST_NOISE_IN_HALF if self.is_coarse else _MOST_NOISE):
            return None
        return (
            f"the unsharded model's own gradients move by {outcome.noise:.0%} between "
            f"{dtype_name(self.dtype)} and {dtype_name(self._wide)}, which is more than rounding, "
            "so no fault could be told from it. Hint: look for code that depends on the dtype, or "
            "that subtracts nearly equal numbers."
        )

    def expected_loss(self, outcome: ReferenceStep, noise: float) -> Expected:
        last = next(reversed(outcome.exact.activations.values()), outcome.exact.loss)
        # A loss near zero is a difference of larger terms, and carries their rounding.
        scale = max(largest(outcome.exact.loss), min(largest(last), _MASKED) / 10)
        return Expected(
            outcome.exact.loss, self._allowed(scale, noise), self.dtype, must_be_finite=True
        )

    def expected_activation(
        self, outcome: ReferenceStep, name: str
    ) -> tuple[Expected, torch.Tensor] | None:
        """The value, with masks zeroed, and where it is not a mask."""
        exact, native = outcome.exact.activations.get(name), outcome.native.activations.get(name)
        if exact is None or native is None or exact.shape != native.shape:
            return None
        ordinary = exact.abs() < _MASKED
        exact = exact.where(ordinary, 0)
        dtype = max(self.dtype, native.dtype, key=rounding)
        allowed = self._allowed(largest(exact), distance(exact, native.where(ordinary, 0)), dtype)
        return Expected(exact, allowed, dtype), ordinary

    def expected_buffers(self) -> dict[str, Expected]:
        natives = buffers_of(self._native)
        expected = {}
        for name, exact in buffers_of(self.exact).items():
            if name in natives and not exact.isnan().any():
                dtype = max(self.dtype, natives[name].dtype, key=rounding)
                ordinary, native = without_masks(exact), without_masks(natives[name])
                allowed = self._allowed(largest(ordinary), distance(ordinary, native), dtype)
                share = rounding(dtype) if rounding(exact.dtype) else 0.0
                expected[name] = Expected(exact, allowed if share else 0, dtype, relative=share)
        return expected


@torch.no_grad()
def _load(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    for name, tensor in (parameters_of(model) | buffers_of(model)).items():
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])


def _gradients(model: nn.Module) -> dict[str, torch.Tensor]:
    return {n: p.grad.to_dense() for n, p in parameters_of(model).items() if p.grad is not None}
