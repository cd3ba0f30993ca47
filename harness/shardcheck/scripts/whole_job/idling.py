"""Backward, clipping, the scaler and the optimizer in a skipped step. They do nothing."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import GRADIENT
from shardcheck.integrations import INTEGRATIONS


class Idling:
    """Makes backward and the updates do nothing.

    `is_on` is true from a skipped forward to the next one that runs.
    """

    def __init__(self, on_step: Callable[[Any], object]) -> None:
        """`on_step` is for a library that steps without the optimizer being called."""
        self.is_on, self._undo = False, ExitStack()
        self.trained: set[Tensor] = set()
        """The parameters that got a gradient when their step last ran in full."""
        self.optimizers: dict[int, Any] = {}
        """The optimizers that have stepped in full, by their ids."""
        self._has_gradients, self._made = False, list[Tensor]()
        self._norm: Any = None
        self._held: list[tuple[dict[str, Any], list[Tensor]]] = []
        for module in (nn.utils, nn.utils.clip_grad):  # A script may import it by name.
            patches.wrap(Reason.SKIPPING, module, "clip_grad_norm_", self._clip)
        for integration in INTEGRATIONS:
            integration.skip_updates(lambda: self.is_on, on_step)

    def start(self) -> None:
        if self.is_on:
            return
        self.is_on, scaler = True, torch.amp.GradScaler
        stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.autograd, "backward", self._backward),
            (scaler, "unscale_", lambda *_: None),
            (scaler, "update", lambda *_, **__: None),
            (scaler, "step", lambda _, scaler, optimizer, *args: optimizer.step(*args)),
        ]
        for each in self.optimizers.values():
            if isinstance(each, Optimizer) and not type(each).__module__.startswith("torch."):
                stand_ins.append((each, "step", partial(_step_with_hooks_only, each)))
        for owner, name, call in stand_ins:
            self._undo.enter_context(patches.wrap(Reason.SKIPPING, owner, name, call))
        gradient = property(self._gradient, GRADIENT.__set__, GRADIENT.__delete__)
        self._undo.enter_context(patches.replace(Reason.SKIPPING, Tensor, "grad", gradient))

    def stop(self) -> None:
        self.is_on = False
        self._forget_gradients()
        self._undo.close()

    def _backward(self, *_: Any, **__: Any) -> None:
        self._has_gradients = True

    def _gradient(self, tensor: Tensor) -> Tensor | None:
        """A script that reads its gradients, as to reduce them by hand, gets zeros."""
        if (found := GRADIENT.__get__(tensor)) is None and self._has_gradients:
            is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
            if tensor in self.trained and not is_torchs:
                tensor.grad = found = torch.zeros_like(tensor)
                self._made.append(tensor)
        return found  # type: ignore[no-any-return]

    def _forget_gradients(self) -> None:
        self._has_gradients = False
        while self._made:
            self._made.pop().grad = None

    def _clip(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **options)
        if not self.is_on or self._norm is None:
            self._norm = original(*args, **options)
            return self._norm
        return self._norm.clone()

    def before_step(self, optimizer: Optimizer) -> None:
        """Hides an optimizer's parameters. Its step still runs, for its closure and its hooks."""
        for group in optimizer.param_groups:
            self._held.append((group, group["params"]))
            group["params"] = []

    def after_step(self) -> None:
        for group, parameters in self._held:
            group["params"] = parameters
        self._held = []
        self._forget_gradients()


_HOOKS_ONLY = Optimizer.profile_hook_step(lambda optimizer: None)


def _step_with_hooks_only(
    optimizer: Optimizer, step: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """A script's own optimizer may raise on no parameters. A closure must still be run by it."""
    has_closure = any(map(callable, (*args, *options.values())))
    return step(*args, **options) if has_closure else _HOOKS_ONLY(optimizer)
