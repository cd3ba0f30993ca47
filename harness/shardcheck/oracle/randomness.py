"""Giving the sharded model and its references the same random numbers."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor
from torch.nn import functional

from shardcheck.compat.patching import patched
from shardcheck.oracle.pytrees import map_tensors, tensors_in

Draw = Callable[[torch.Tensor], torch.Tensor]
"""Applies one call's dropout to a tensor of ones."""
Masks = Callable[[torch.Tensor, Draw], torch.Tensor]
"""Says which elements of an input are kept."""
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
FILLS = ("bernoulli_", "exponential_", "normal_", "random_", "uniform_")
_SAMPLERS = ("bernoulli", "multinomial", "normal", "randint", "randint_like", "randperm")


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def device_state(device: torch.device) -> torch.Tensor | None:
    module = getattr(torch, device.type)
    return module.get_rng_state() if hasattr(module, "get_rng_state") else None


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    python, numpy_state, host = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    on_device = device_state(device)
    try:
        yield
    finally:
        random.setstate(python)
        numpy.random.set_state(numpy_state)
        torch.set_rng_state(host)
        if on_device is not None:
            getattr(torch, device.type).set_rng_state(on_device)


def draw_mask(input: torch.Tensor, draw: Draw) -> torch.Tensor:
    return (draw(torch.ones(input.shape, dtype=torch.float32, device="cpu")) != 0).to(input.device)


@contextmanager
def drawn_on_the_host(masks: Masks = draw_mask) -> Iterator[list[bool]]:
    """Devices and dtypes draw different numbers from one seed, so draw all in host float32.

    These are patches, not a torch function mode, which would miss a checkpoint's recomputation.
    Yields a list that is not empty once an attention's dropout has been left out.
    """
    left_out: list[bool] = []
    with ExitStack() as stack:
        for name in DROPOUTS:
            dropout = _dropout(getattr(functional, name), masks)
            stack.enter_context(patched(functional, name, dropout))
        for name in ("rand", "randn"):
            draw = getattr(torch, name)
            stack.enter_context(patched(torch, name, _drawing(draw)))
            stack.enter_context(patched(torch, f"{name}_like", _drawing_like(_drawing(draw))))
        for name in FILLS:
            stack.enter_context(patched(torch.Tensor, name, _filling(getattr(torch.Tensor, name))))
        for owner, name in product((torch, torch.Tensor), _SAMPLERS):
            if hasattr(owner, name):
                stack.enter_context(patched(owner, name, _sampling(getattr(owner, name))))
        attention = _without_dropout(functional.scaled_dot_product_attention, left_out)
        stack.enter_context(patched(functional, "scaled_dot_product_attention", attention))
        yield left_out


def _dropout(original: Callable[..., torch.Tensor], masks: Masks) -> Callable[..., torch.Tensor]:
    def dropout(
        input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if not training or not p:
            return input
        kept = masks(input, lambda ones: original(ones, p, True))
        scale = 1 / (1 - p) if p < 1 else 0
        return input.mul_(kept).mul_(scale) if inplace else input * kept * scale

    return dropout


def _drawing(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def draw(*size: Any, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:
        if _has_a_devices_generator(options) or "out" in options:
            return original(*size, dtype=dtype, device=device, **options)
        needs_gradient = options.pop("requires_grad", False)
        drawn = original(*size, dtype=torch.float32, device="cpu", **options)
        device = torch.get_default_device() if device is None else device
        return drawn.to(device, dtype or torch.get_default_dtype()).requires_grad_(needs_gradient)

    return draw


def _drawing_like(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def draw_like(input: torch.Tensor, *, memory_format: Any = None, **options: Any) -> Any:
        given = {name: value for name, value in options.items() if value is not None}
        return draw(input.shape, **{"dtype": input.dtype, "device": input.device} | given)

    return draw_like


def _filling(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def fill(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        if _has_a_devices_generator(options) or isinstance(tensor, DTensor) or tensor.is_meta:
            return original(tensor, *args, **options)
        drawn = _in_host_float32(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        args, options = map_tensors(_in_host_float32, (args, options))
        return tensor.copy_(original(drawn, *args, **options))

    return fill


def _sampling(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def sample(*args: Any, **options: Any) -> torch.Tensor:
        like = next(tensors_in((args, options)), None)
        if _has_a_devices_generator(options) or "out" in options or isinstance(like, DTensor):
            return original(*args, **options)
        device = options.pop("device", None)
        args, options = map_tensors(_in_host_float32, (args, options))
        if like is None:
            drawn = original(*args, device="cpu", **options)
            return drawn.to(torch.get_default_device() if device is None else device)
        drawn = original(*args, **options)
        follows = drawn.is_floating_point() and not options.get("dtype")
        return drawn.to(device or like.device, like.dtype if follows else drawn.dtype)

    return sample


def _has_a_devices_generator(options: dict[str, Any]) -> bool:
    return options.get("generator") is not None and options["generator"].device.type != "cpu"


def _in_host_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _without_dropout(
    original: Callable[..., torch.Tensor], left_out: list[bool]
) -> Callable[..., torch.Tensor]:
    """A fused kernel's mask cannot be reproduced, and the kernel is worth more than its dropout."""

    def attention(*args: Any, **options: Any) -> torch.Tensor:
        if args[4] if len(args) > 4 else options.get("dropout_p"):
            left_out.append(True)
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **options)
        return original(*args, **options | {"dropout_p": 0.0})

    return attention
