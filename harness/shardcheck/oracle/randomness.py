"""Gives a run and its reference the same random numbers, whatever their device and dtype.

These are patches, not a torch function mode, which would miss a checkpoint's recomputation.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional

from shardcheck.oracle import shards
from shardcheck.oracle.pytrees import map_tensors

Draw = Callable[..., torch.Tensor]
_FILLS = ("bernoulli_", "exponential_", "normal_", "random_", "uniform_")
_SAMPLERS = ("bernoulli", "multinomial", "normal", "randint_like")
_INTEGER_FACTORIES = ("randint", "randperm")


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def device_state(device: torch.device) -> torch.Tensor | None:
    module = getattr(torch, device.type)
    return module.get_rng_state() if hasattr(module, "get_rng_state") else None


def device_seed(device: torch.device) -> int:
    return getattr(getattr(torch, device.type), "initial_seed", int)()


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


class MaskSeeds:
    """A dropout draws one seed from the generator that it would have used.

    So two calls would have had the same mask just when they get the same seed.
    """

    def __init__(self) -> None:
        self._earlier: dict[int, torch.Tensor] = {}
        self._known: dict[int, set[int]] = {}
        """The states in which dropout has left the device's generator, by its seed."""
        self.has_other_draws = False

    def look_at(self, device: torch.device, has_drawn: bool = False) -> None:
        """Whether anything but dropout has moved its generator on, since the first look."""
        if (state := device_state(device)) is not None:
            known = self._known.setdefault(device_seed(device), {_key(state)})
            self.has_other_draws |= not has_drawn and _key(state) not in known
            known.add(_key(state))

    def draw(self, input: torch.Tensor) -> int:
        before = torch.get_rng_state()
        self.look_at(input.device)
        numbers = torch.empty(2, dtype=torch.float32, device=input.device)
        if isinstance(input, DTensor):  # On a device, it keeps its replicas' generators in step.
            mesh = input.device_mesh
            numbers = DTensor.from_local(numbers, mesh, [Replicate()] * mesh.ndim)
        seed = hash(tuple(shards.local(torch.ops.aten.uniform_(numbers)).tolist())) % 2**32
        self._earlier[_key(torch.get_rng_state())] = self._earlier.get(_key(before), before)
        self.look_at(input.device, has_drawn=True)
        return seed

    def rewind(self) -> None:
        """Undoes dropout's use of the host's generator, so that other draws do not depend on it."""
        if self._earlier and (state := self._earlier.get(_key(torch.get_rng_state()))) is not None:
            torch.set_rng_state(state)


def _key(state: torch.Tensor) -> int:
    return hash(state.numpy().tobytes())


def draws_on_the_host() -> Iterator[tuple[Any, str, Draw]]:
    """Yields each of torch's random functions, with a wrapper that draws on the host in float32."""
    for name in ("rand", "randn"):
        yield torch, name, _draw
        yield torch, f"{name}_like", _draw_like
    for name in _INTEGER_FACTORIES:
        yield torch, name, _create
    for name in _FILLS:
        yield torch.Tensor, name, _fill
    for owner, name in product((torch, torch.Tensor), _SAMPLERS):
        if hasattr(owner, name):
            yield owner, name, _sample


def _draw(original: Draw, *size: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if _has_a_devices_generator(options) or "out" in options or _is_complex(dtype):
        return original(*size, dtype=dtype, device=device, **options)
    needs_gradient = options.pop("requires_grad", False)
    drawn = original(*size, dtype=torch.float32, device="cpu", **options)
    device = torch.get_default_device() if device is None else device
    return drawn.to(device, dtype or torch.get_default_dtype()).requires_grad_(needs_gradient)


def _draw_like(original: Draw, input: torch.Tensor, **options: Any) -> torch.Tensor:
    if isinstance(input, DTensor) or input.is_complex():
        return original(input, **options)
    given = {name: value for name, value in options.items() if value is not None}
    like = torch.empty(input.shape, dtype=torch.float32, device="cpu")
    return _draw(original, like, **{"dtype": input.dtype, "device": input.device} | given)


def _fill(original: Draw, tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """A DTensor's numbers are drawn whole."""
    if _has_a_devices_generator(options) or tensor.is_meta:
        return original(tensor, *args, **options)
    drawn = _in_host_float32(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
    args, options = map_tensors(_in_host_float32, (args, options))
    original(drawn, *args, **options)
    if not isinstance(tensor, DTensor):
        return tensor.copy_(drawn)
    shards.Piece(tensor).overwrite(tensor, drawn)
    return tensor


def _create(original: Draw, *args: Any, **options: Any) -> torch.Tensor:
    """A bound or a size may be a tensor on any device, which says nothing about the result's."""
    if _has_a_devices_generator(options) or "out" in options:
        return original(*args, **options)
    device = options.pop("device", None)
    drawn = original(*args, device="cpu", **options)
    return drawn.to(torch.get_default_device() if device is None else device)


def _sample(original: Draw, *args: Any, **options: Any) -> torch.Tensor:
    """The result follows the first tensor among the arguments, such as the probabilities."""
    like = next((a for a in (*args, *options.values()) if isinstance(a, torch.Tensor)), None)
    if like is None:
        return _create(original, *args, **options)
    if _has_a_devices_generator(options) or "out" in options or isinstance(like, DTensor):
        return original(*args, **options)
    device = options.pop("device", None)
    args, options = map_tensors(_in_host_float32, (args, options))
    drawn = original(*args, **options)
    follows = drawn.is_floating_point() and not options.get("dtype")
    return drawn.to(device or like.device, like.dtype if follows else drawn.dtype)


def _is_complex(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_complex


def _has_a_devices_generator(options: dict[str, Any]) -> bool:
    return options.get("generator") is not None and options["generator"].device.type != "cpu"


def _in_host_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """A fused kernel takes no mask for its dropout."""
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_boolean else scores + attn_mask
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)  # Such a row attends to nothing.
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return (functional.dropout(weights, dropout_p) @ value.to(wide)).to(dtype)
