"""The unsharded model on the host: once in float64 for the truth, once in its own dtypes.

How far the second lies from the first is the rounding that correct code shows on this very step.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from shardcheck.oracle import randomness
from shardcheck.oracle.casts import Casts, RoundedInput
from shardcheck.oracle.compare import (
    MASKED,
    buffers_of,
    distance,
    dtype_name,
    largest,
    parameters_of,
    rounding,
)
from shardcheck.oracle.copies import ModelCopies
from shardcheck.oracle.masks import Recording
from shardcheck.oracle.passes import Loss, Pass, copy_batch, run_on_host
from shardcheck.oracle.scale import relative_distance

_MOST_NOISE, _MOST_NOISE_IN_HALF = 0.05, 0.5
"""Of the gradients' size. A ReLU or a router that flips on a rounding error stays below these."""
UNREPLAYABLE = (
    "randomness that cannot be replayed: {}. Hint: draw with torch.rand, torch.randn or "
    "torch.nn.functional.dropout from torch's default generator, or pass the draws in the batch."
)


@dataclass
class Imitation:
    """What the host's copies take over from the parallel model."""

    kinds: dict[str, list[Any]]
    """For each parameter and buffer, the name of its dtype and whether it needs a gradient."""
    casts: Casts
    watched: list[str]
    """The modules whose inputs and outputs are kept."""
    add_methods: Callable[[nn.Module], None]
    find_hints: Callable[[nn.Module, list[str]], AbstractContextManager[None]]
    records_masks: bool


@dataclass
class ReferenceStep:
    """The references' pass over one batch."""

    exact: Pass
    native: Pass
    is_random: bool
    masks: Recording
    problem: str | None = None
    """Why nothing could be judged by it."""
    hints: list[str] = field(default_factory=list)


class Reference:
    """The host's copies of the model."""

    def __init__(self, copies: ModelCopies, imitation: Imitation, loss: Loss) -> None:
        self._copies, self._imitation, self._loss = copies, imitation, loss
        self.wide = torch.float64
        self._loaded: dict[str, torch.Tensor] = {}
        self.exact = self._plain().double()  # Not `to`, which would make complex buffers real.
        self.native = self._cast_as_sharded()
        self._is_studied = False
        self.left_out_dropout = False
        trained = (getattr(torch, dtype) for dtype, trains in imitation.kinds.values() if trains)
        self.dtype = max([*trained, *imitation.casts.dtypes], key=rounding, default=torch.float32)
        """The coarsest dtype in play."""

    def _plain(self) -> nn.Module:
        """A host copy, frozen and converted as the `shard` function left the sharded one."""
        model = self._copies.make_on_host()
        self._imitate(model, converts=True)
        return model

    def _imitate(self, model: nn.Module, converts: bool) -> None:
        for name, tensor in (parameters_of(model) | buffers_of(model)).items():
            if kind := self._imitation.kinds.get(name):
                if converts:
                    tensor.data = tensor.data.to(getattr(torch, kind[0]))
                tensor.requires_grad_(kind[1])
        self._imitation.add_methods(model)

    def _cast_as_sharded(self) -> nn.Module:
        model = self._plain()
        self._imitation.casts.add_to(model)
        return model

    def carry_on_from(self, earlier: "Reference") -> None:
        """Keep what the earlier run's modules have counted or noted, as if it had never stopped."""
        self.exact, self.wide, self._is_studied = earlier.exact, earlier.wide, True
        self._imitate(self.exact, converts=False)
        for ours, theirs in zip(self.native.modules(), earlier.native.modules(), strict=True):
            state = vars(theirs).items()
            vars(ours).update({k: v for k, v in state if isinstance(v, int | float | torch.Tensor)})
        self.load(buffers_of(self.exact))

    def load(self, values: dict[str, torch.Tensor]) -> None:
        """Start the next step from the sharded model's own parameters and buffers."""
        self._loaded = values
        for model in (self.exact, self.native):
            _load(model, values)

    def run(self, batch: Any, seed: int) -> ReferenceStep:
        masks, rounded = Recording(), self._imitation.casts.rounded
        rounded.clear()
        draw = masks if self._imitation.records_masks else randomness.draw_mask
        native, is_random = self._pass(self.native, batch, seed, masks=draw)
        is_random |= bool(masks)  # Dropout under a forked generator leaves no other trace.
        after_native = torch.get_rng_state()
        step = ReferenceStep(self._exact_pass(batch, seed), native, is_random, masks)
        if not torch.equal(after_native, torch.get_rng_state()):  # It would pass for rounding.
            step.problem = UNREPLAYABLE.format("what the model draws depends on its dtype")
        found = None if self._is_studied else self._study(batch, seed, step)
        step.problem = step.problem or found or self._changed_input(rounded, step) or self._noise()
        return step

    def _exact_pass(self, batch: Any, seed: int) -> Pass:
        try:
            return self._pass(self.exact, batch, seed, self.wide)[0]
        except (RuntimeError, TypeError):
            if self.wide == torch.float32:
                raise
            self.wide = torch.float32  # The model insists on float32 somewhere.
            _load(self.exact.float(), self._loaded)
            return self._exact_pass(batch, seed)

    def _study(self, batch: Any, seed: int, step: ReferenceStep) -> str | None:
        """Run the first step once more: does it repeat, and what could go wrong in parallel?"""
        self._is_studied = True
        _load(replica := self._cast_as_sharded(), self._loaded)
        watch = partial(self._imitation.find_hints, replica, step.hints)
        again, _ = self._pass(replica, batch, seed, watch=watch)
        if distance(again.loss, step.native.loss) > rounding(torch.float32) / 100 * largest(
            again.loss
        ):
            return UNREPLAYABLE.format("two runs from one seed give different losses")
        del replica
        if self._imitation.casts.dtypes and (
            changed := self._changed_by_casts(batch, seed, step.exact)
        ):
            return (
                f"the mixed-precision cast changes {changed} by more than rounding: it copies each "
                "list, dict and dataclass that a unit takes or returns, so layers that share one "
                "miss each other's changes. Hint: return what a layer adds, keep it in an object "
                "of another kind, or use MixedPrecisionPolicy(cast_forward_inputs=False)."
            )
        return None

    def _changed_by_casts(self, batch: Any, seed: int, exact: Pass) -> str:
        """Such a change would be in the native run too, and pass for its rounding."""
        model = self._plain().double() if self.wide == torch.float64 else self._plain().float()
        self._imitation.casts.add_to(model, rounds=False)
        _load(model, self._loaded)
        seen, _ = self._pass(model, batch, seed, self.wide)
        ours, theirs = (
            each.results()
            | {f"the gradient of {name}": value for name, value in gradients_of(copy).items()}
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

    def _changed_input(self, inputs: list[RoundedInput], step: ReferenceStep) -> str | None:
        if not inputs:
            return None
        native = step.native.results()
        drifts = [
            largest(native[name] - value) / largest(value)
            for name, value in step.exact.results().items()
            if name in native and native[name].shape == value.shape and 0 < largest(value) < MASKED
        ]
        for rounded in inputs:
            epsilons = 4 if rounded.whole_numbers else 16
            if max(drifts, default=0) > torch.finfo(self.dtype).eps * epsilons:
                return (
                    f"an input of {rounded.unit} is changed by the cast to "
                    f"{dtype_name(self.dtype)}: {rounded.before:g} becomes {rounded.after:g}, "
                    f"and results move by {max(drifts):.0%}. Hint: pass it as an integer, or use "
                    "MixedPrecisionPolicy(cast_forward_inputs=False)."
                )
        return None

    def _noise(self) -> str | None:
        """A tolerance taken from such a run would let anything pass."""
        noise = relative_distance(gradients_of(self.native), gradients_of(self.exact))
        if noise <= (_MOST_NOISE_IN_HALF if is_coarse(self.dtype) else _MOST_NOISE):
            return None
        return (
            f"the unsharded model's own gradients move by {noise:.0%} between "
            f"{dtype_name(self.dtype)} and {dtype_name(self.wide)}, which is more than rounding, "
            "so no fault could be told from it. Hint: look for code that depends on the dtype, or "
            "that subtracts nearly equal numbers."
        )

    def _pass(
        self,
        model: nn.Module,
        batch: Any,
        seed: int,
        floats: torch.dtype | None = None,
        watch: Callable[[], Any] = nullcontext,
        masks: randomness.Masks = randomness.draw_mask,
    ) -> tuple[Pass, bool]:
        randomness.seed_host(seed)
        before, batch = torch.get_rng_state(), copy_batch(batch, "cpu", floats)
        with randomness.drawn_on_the_host(masks) as left_out, watch():
            seen = run_on_host(model, self._loss, batch, self._imitation.watched)
        self.left_out_dropout |= bool(left_out)
        return seen, bool(left_out) or not torch.equal(before, torch.get_rng_state())


def is_coarse(dtype: torch.dtype) -> bool:
    return rounding(dtype) > rounding(torch.float32)


def gradients_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {n: p.grad.to_dense() for n, p in parameters_of(model).items() if p.grad is not None}


@torch.no_grad()
def _load(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    for name, tensor in (parameters_of(model) | buffers_of(model)).items():
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
