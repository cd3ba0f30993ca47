"""The unsharded model on the host: once in float64 for the truth, once in its own dtypes.

How far the second lies from the first is the rounding that correct code shows on this very step.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardcheck.compat.modules import clean_name
from shardcheck.oracle.casts import RoundedInput
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.measures import add_products
from shardcheck.oracle.randomness import seed_host
from shardcheck.oracle.record import Record
from shardcheck.oracle.tensors import (
    MASKED,
    buffers_of,
    distance,
    dtype_name,
    gradients_of,
    largest,
    parameters_of,
)
from shardcheck.oracle.tolerance import coarsest, rounding, too_noisy
from shardcheck.parity.batches import copy_batch
from shardcheck.parity.copies import ModelCopies
from shardcheck.parity.passes import run_on_host
from shardcheck.parity.program import Loss
from shardcheck.parity.whole_model import WholeModel
from shardcheck.protocol.wording import first_line

_MIXED_DTYPES = re.compile("double|float64|dtype|scalar type", re.IGNORECASE)


@dataclass
class HostStep:
    """The two copies' passes over one batch."""

    exact: Record
    native: Record
    ran_own_backward: bool
    problem: Difference | None = None


class HostCopies:
    """The copies of the model that run on the host, as the reference.

    `facts` has what their first pass showed could go wrong in parallel.
    """

    def __init__(self, copies: ModelCopies, whole: WholeModel, loss: Loss) -> None:
        self._copies, self._whole, self._loss = copies, whole, loss
        self.wide, self.refusal = torch.float64, ""
        """The reference's dtype, with float64's error if the model insists on float32."""
        self._loaded: dict[str, torch.Tensor] = {}
        self.exact = self._plain().double()  # Not `to`, which would make complex buffers real.
        self.native = self._cast_as_sharded()
        self._is_studied, self.facts = False, dict[Fact, Any]()
        self._modules = [n for n, _ in copies.original.named_modules() if n == clean_name(n)]
        trained = [dtype for dtype, trains in whole.kinds.values() if trains]
        self.dtype = coarsest(*trained or ["float32"], *whole.casts.dtypes)

    def _plain(self) -> nn.Module:
        """A host copy, frozen and converted as the `shard` function left the sharded one."""
        model = self._copies.make_on_host()
        self._convert(model, converts=True)
        return model

    def _convert(self, model: nn.Module, converts: bool) -> None:
        for name, tensor in (parameters_of(model) | buffers_of(model)).items():
            if kind := self._whole.kinds.get(name):
                if converts:
                    tensor.data = tensor.data.to(getattr(torch, kind[0]))
                tensor.requires_grad_(kind[1])
        self._whole.add_methods(model)

    def _cast_as_sharded(self) -> nn.Module:
        model = self._plain()
        self._whole.casts.add_to(model)
        return model

    def carry_on_from(self, earlier: "HostCopies") -> None:
        """Keep what the earlier run's modules have counted or noted, as if it had never stopped."""
        self.exact, self.wide, self._is_studied = earlier.exact, earlier.wide, True
        self.refusal = earlier.refusal
        self._convert(self.exact, converts=False)
        for ours, theirs in zip(self.native.modules(), earlier.native.modules(), strict=True):
            state = vars(theirs).items()
            vars(ours).update({k: v for k, v in state if isinstance(v, int | float | torch.Tensor)})
        self.load(buffers_of(self.exact))

    def load(self, values: dict[str, torch.Tensor]) -> None:
        """Start the next step from the sharded model's own parameters and buffers."""
        self._loaded = values
        for model in (self.exact, self.native):
            _load(model, values)

    def run(self, batch: Any, seed: int) -> HostStep:
        (rounded := self._whole.casts.rounded).clear()
        native, ran_own_backward = self._pass(self.native, batch, seed)
        after_native = torch.get_rng_state()
        try:
            step = HostStep(self._exact_pass(batch, seed), native, ran_own_backward)
        except (RuntimeError, TypeError) as error:
            text = f"the model runs in its own dtypes, but not in {dtype_name(self.wide)}: {error}"
            problem = Difference(Kind.FAILS_IN_FLOAT64, first_line(text), is_fault=False)
            return HostStep(native, native, ran_own_backward, problem)
        if not torch.equal(after_native, torch.get_rng_state()):  # It would pass for rounding.
            step.problem = unreplayable("what the model draws depends on its dtype")
        found = None if self._is_studied else self._study(batch, seed, step)
        step.problem = step.problem or found or self._changed_input(rounded, step) or self._noise()
        return step

    def _exact_pass(self, batch: Any, seed: int) -> Record:
        try:
            return self._pass(self.exact, batch, seed, self.wide)[0]
        except (RuntimeError, TypeError) as error:
            if self.refusal or not _MIXED_DTYPES.search(str(error)):
                raise
            # With no noise to allow for, its tolerance is then narrower.
            self.wide, self.refusal = torch.float32, first_line(str(error))
            _load(self.exact.float(), self._loaded)
            return self._exact_pass(batch, seed)

    def _study(self, batch: Any, seed: int, step: HostStep) -> Difference | None:
        """Run the first step once more: does it repeat, and what could go wrong in parallel?"""
        self._is_studied = True
        _load(replica := self._cast_as_sharded(), self._loaded)
        again, _ = self._pass(replica, batch, seed, study=self._whole.studying(replica, self.facts))
        first, second = (sum(each.losses, torch.zeros(())) for each in (step.native, again))
        if distance(first, second) > rounding(torch.float32) / 100 * largest(second):
            return unreplayable("two runs from one seed give different losses")
        del replica
        if self._whole.casts.dtypes and (changed := self._changed_by_casts(batch, seed, step)):
            text = (
                f"the mixed-precision cast changes {changed} by more than rounding: it copies each "
                "list, dict and dataclass that a unit takes or returns, so layers that share one "
                "miss each other's changes"
            )
            return Difference(Kind.COPIED_BY_THE_CAST, text)
        return None

    def _changed_by_casts(self, batch: Any, seed: int, step: HostStep) -> str:
        """Such a change would be in the native run too, and pass for its rounding."""
        model = self._plain().double() if self.wide == torch.float64 else self._plain().float()
        self._whole.casts.add_to(model, rounds=False)
        _load(model, self._loaded)
        seen, _ = self._pass(model, batch, seed, self.wide)
        ours, theirs = (
            _results(record) | {f"the gradient of {n}": g for n, g in gradients_of(copy).items()}
            for record, copy in ((seen, model), (step.exact, self.exact))
        )
        passed_along = {str(at) for at in step.exact.activations}  # It may never be read.
        for name, value in theirs.items():
            if name in ours and ours[name].shape == value.shape:
                allowed = rounding(torch.float32) * largest(value)
                if distance(ours[name], value) > allowed + 1e-12:
                    return name
            elif name not in passed_along:
                return name
        return ""

    def _changed_input(self, inputs: list[RoundedInput], step: HostStep) -> Difference | None:
        if not inputs:
            return None
        casting = {module for cast in self._whole.casts.casts for module in cast.modules}
        native, exact = (_results(each, casting) for each in (step.native, step.exact))
        drifts = [
            distance(native[name], value) / largest(value)
            for name, value in exact.items()
            if name in native and native[name].shape == value.shape and 0 < largest(value) < MASKED
        ]
        for rounded in inputs:
            if max(drifts, default=0) > rounding(self.dtype) * (2 if rounded.whole_numbers else 8):
                text = (
                    f"an input of {rounded.unit} is changed by the cast to {self.dtype}: "
                    f"{rounded.before:g} becomes {rounded.after:g}, and results move by "
                    f"{max(drifts):.0%}"
                )
                return Difference(Kind.ROUNDED_INPUT, text)
        return None

    def _noise(self) -> Difference | None:
        products, native = [0.0] * 6, gradients_of(self.native)
        for name, exact in gradients_of(self.exact).items():
            add_products(products, exact, exact, native.get(name, exact))
        if not (moved := too_noisy(products, self.dtype)):
            return None
        text = (
            f"the unsharded model's own gradients move by {moved:.0%} between {self.dtype} and "
            f"{dtype_name(self.wide)}, which is more than rounding, so no fault could be told "
            "from it"
        )
        return Difference(Kind.TOO_NOISY, text, is_fault=False)

    def _pass(
        self,
        model: nn.Module,
        batch: Any,
        seed: int,
        floats: torch.dtype | None = None,
        study: AbstractContextManager[Any] | None = None,
    ) -> tuple[Record, bool]:
        seed_host(seed)
        batch = copy_batch(batch, "cpu", floats)
        with study or nullcontext():
            record, ran_own_backward = run_on_host(
                model, self._loss, batch, () if study else self._modules
            )
        record.dtype = self.dtype
        return record, ran_own_backward


def unreplayable(why: str) -> Difference:
    return Difference(
        Kind.UNREPLAYABLE, f"randomness that cannot be replayed: {why}", is_fault=False
    )


def _results(record: Record, modules: set[str] | None = None) -> dict[str, torch.Tensor]:
    kept = {
        str(at): x for at, x in record.activations.items() if not modules or at.module in modules
    }
    return kept | {"the loss": sum(record.losses, torch.zeros(()))}


@torch.no_grad()
def _load(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    for name, tensor in (parameters_of(model) | buffers_of(model)).items():
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
