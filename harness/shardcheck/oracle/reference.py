"""The unsharded model on the host: once in float64 for the truth, once as the policies cast it.

How far the second lies from the first is the rounding that correct code shows on this very step.
"""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from shardcheck.compat import Unit
from shardcheck.oracle import randomness
from shardcheck.oracle.compare import (
    Expected,
    buffers_of,
    distance,
    largest,
    parameters_of,
    rounding,
)
from shardcheck.oracle.copies import Copies
from shardcheck.oracle.dataflow import Dataflow, lost_by_sharding
from shardcheck.oracle.nests import map_tensors
from shardcheck.oracle.passes import Loss, Pass, placed, run_on_host, title

_MASKED = 6e4
"""Larger activations are masks, whose value depends on the dtype."""


@dataclass
class Rounded:
    """An input that a policy's cast changed by more than an activation's rounding."""

    unit: str
    before: float
    after: float
    whole_numbers: bool


@dataclass
class Outcome:
    """The references' pass over this rank's batch."""

    exact: Pass
    native: Pass
    gradients: dict[str, dict[str, Any]]
    """For each parameter that got one: its `values`, its `scale` and the native run's `noise`."""
    is_random: bool
    unreplayable: str = ""
    """Why two copies would not draw the same numbers."""
    suspicions: list[str] = field(default_factory=list)
    rounded: list[Rounded] = field(default_factory=list)


def give_fsdp_methods(module: nn.Module) -> None:
    """So that a loss may call `set_requires_gradient_sync` and the like on any copy."""
    for method in vars(FSDPModule):
        if not method.startswith("_"):
            vars(module).setdefault(method, lambda *args, **kwargs: UnshardHandle())


class Reference:
    def __init__(self, copies: Copies, sharded: nn.Module, units: list[Unit], loss: Loss) -> None:
        self._copies, self._units, self._loss = copies, units, loss
        self._watched = [name for unit in units for name in unit.modules]
        self._like = parameters_of(sharded) | buffers_of(sharded)
        self._rounded: list[Rounded] = []
        self._wide = torch.float64
        self.exact = self._plain().double()  # Not `to`, which would make complex buffers real.
        self._native = self._cast_as_sharded()
        self._replica: nn.Module | None = self._cast_as_sharded()
        dtypes = [t.dtype for t in parameters_of(sharded).values() if t.requires_grad]
        for policy in (unit.policy for unit in units):
            dtypes += filter(None, (policy.param_dtype, policy.reduce_dtype, policy.output_dtype))
        self.dtype = max(dtypes, key=rounding, default=torch.float32)
        """The coarsest dtype in play."""

    def _plain(self) -> nn.Module:
        """A host copy, frozen and converted as the `shard` function left the sharded one."""
        model = self._copies.make_on_host()
        for name, tensor in (parameters_of(model) | buffers_of(model)).items():
            if (like := self._like.get(name)) is not None:
                tensor.data = tensor.data.to(like.dtype)
                tensor.requires_grad_(like.requires_grad)
        for name in self._watched:
            give_fsdp_methods(model.get_submodule(name))
        return model

    def _cast_as_sharded(self) -> nn.Module:
        model = self._plain()
        for unit in self._units:
            dtype = unit.policy.param_dtype
            for parameter in map(model.get_parameter, unit.parameters):
                if dtype and parameter.is_floating_point():
                    parameter.data = parameter.data.to(dtype)
            for name in unit.modules:
                module = model.get_submodule(name)
                if dtype and unit.policy.cast_forward_inputs:
                    cast = _casting(partial(self._cast_input, title(name), dtype))
                    module.register_forward_pre_hook(cast, with_kwargs=True, prepend=True)
                if output_dtype := unit.policy.output_dtype:
                    module.register_forward_hook(partial(_cast_output, output_dtype))
        return model

    def _cast_input(self, unit: str, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        cast = tensor.to(dtype)
        values = tensor.detach().flatten().double()
        change = (
            (cast.detach().flatten() - values).abs().where((values > -1e4) & (values < 1e30), 0)
        )
        if largest(change) > 2**-5:
            at, whole = change.argmax(), bool((values == values.round()).all())
            self._rounded.append(
                Rounded(unit, float(values[at]), float(cast.flatten()[at].detach()), whole)
            )
        return cast

    def load(self, values: dict[str, torch.Tensor]) -> None:
        """Start the next step from the sharded model's own parameters and buffers."""
        models = [self.exact, self._native] + ([] if self._replica is None else [self._replica])
        with torch.no_grad():
            for model in models:
                for name, tensor in (parameters_of(model) | buffers_of(model)).items():
                    if name in values and values[name].shape == tensor.shape:
                        tensor.copy_(values[name])

    def run(self, batch: Any, seed: int) -> Outcome:
        self._rounded = []
        native, is_random = self._pass(self._native, batch, seed)
        after_native = torch.get_rng_state()
        exact = self._exact_pass(batch, seed)
        outcome = Outcome(exact, native, {}, is_random, rounded=self._rounded[:])
        if not torch.equal(after_native, torch.get_rng_state()):  # It would pass for rounding.
            outcome.unreplayable = "what the model draws depends on its dtype"
        natives = parameters_of(self._native)
        for name, parameter in parameters_of(self.exact).items():
            if (gradient := parameter.grad) is not None:
                gradient, other = gradient.to_dense(), natives[name].grad
                noise = distance(gradient, other.to_dense()) if other is not None else 0.0
                outcome.gradients[name] = {
                    "values": gradient,
                    "scale": largest(gradient),
                    "noise": noise,
                }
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

    def _study(self, replica: nn.Module, batch: Any, seed: int, outcome: Outcome) -> None:
        """Run the first step once more: does it repeat, and can FSDP2 follow it?"""
        dataflow = Dataflow(replica, {tuple(unit.modules): unit.parameters for unit in self._units})
        before = {name: p.detach().clone() for name, p in parameters_of(replica).items()}
        again, _ = self._pass(replica, batch, seed, watch=dataflow.watching)
        outcome.suspicions = [*dataflow.suspicions.values(), *lost_by_sharding(replica, before)]
        drift = distance(again.loss, outcome.native.loss)
        if drift > rounding(torch.float32) / 100 * largest(again.loss):
            outcome.unreplayable = "two runs from one seed give different losses"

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
            seen = run_on_host(model, self._loss, placed(batch, "cpu", floats), self._watched)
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
                    sum(part[key] for part in parts) / divide_by(name) for key in parts[0]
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
            )
            for name, (values, scale, noise) in totals.items()
        }

    def expected_loss(self, outcome: Outcome, noise: float) -> Expected:
        last = next(reversed(outcome.exact.activations.values()), outcome.exact.loss)
        # A loss near zero is a difference of larger terms, and carries their rounding.
        scale = max(largest(outcome.exact.loss), min(largest(last), _MASKED) / 10)
        return Expected(outcome.exact.loss, self._allowed(scale, noise), self.dtype)

    def expected_activation(
        self, outcome: Outcome, name: str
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
            if name in natives and exact.isfinite().all():
                dtype = max(self.dtype, natives[name].dtype, key=rounding)
                allowed = self._allowed(largest(exact), distance(exact, natives[name]), dtype)
                expected[name] = Expected(exact, allowed if exact.is_floating_point() else 0, dtype)
        return expected


def _casting(cast: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(lambda t: cast(t) if t.is_floating_point() else t, (args, kwargs))

    return hook


def _cast_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, output)
