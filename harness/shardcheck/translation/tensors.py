"""Everything that takes a device: factories, `to`, `torch.device` and a few classes."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from shardcheck.compat import builtins
from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import Replacement, converting, is_read_by_a_user, stand_in

_FILLED = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_FACTORIES = (
    *_FILLED,
    *(f"{name}_like" for name in _FILLED),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "empty_strided", "empty_permuted"),
    *("arange", "range", "linspace", "logspace", "eye", "normal", "randperm"),
    *("tril_indices", "triu_indices"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
    *(f"sparse_{name}_tensor" for name in ("coo", "csr", "csc", "bsr", "bsc", "compressed")),
)
_METHODS = [f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full", "tensor")]


def translate_tensors(devices: Devices, is_script: bool) -> None:
    _translate_functions(devices)
    _translate_classes(devices)
    if devices.type != "cuda":
        torch.Tensor.is_cuda = property(  # type: ignore[assignment]
            lambda tensor: tensor.device.type == (devices.type if is_read_by_a_user() else "cuda")
        )
    if devices.is_host:
        _translate_for_the_host()
    if is_script and devices.backend.simulated:
        _wait_for_ddps_broadcast(devices)
    if is_script and not devices.backend.has("pinned_memory"):
        torch.Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign, assignment, misc]


def _translate_functions(devices: Devices) -> None:
    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = devices.translate(kwargs["device"])
        made = original(*args, **kwargs)
        if not devices.touched and builtins.holds_data(made):
            devices.touched = made.device.type == devices.type
        return made

    def move(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return make(original, tensor, *map(devices.translate, args[:1]), *args[1:], **kwargs)

    def cuda(
        _: object, tensor: Any, device: Any = None, non_blocking: bool = False, **more: Any
    ) -> Any:
        target = devices.type if device is None else device
        return tensor.to(target, non_blocking=non_blocking, **more)

    @wraps(move_module := nn.Module.to)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It parses an index by itself, before any tensor moves."""
        kwargs |= {"device": devices.translate(kwargs["device"])} if "device" in kwargs else {}
        return move_module(module, *map(devices.translate, args[:1]), *args[1:], **kwargs)

    nn.Module.to = to  # type: ignore[method-assign, assignment]
    for name in _FACTORIES:
        original = getattr(torch, name)
        setattr(torch, name, replacement := Replacement(original, make))
        builtins.compile_as(replacement, original)
    methods = dict.fromkeys([*_METHODS, devices.type], make) | {"to": move}
    for name, call in (methods if devices.type == "cuda" else methods | {"cuda": cuda}).items():
        if original := getattr(torch.Tensor, name, None):
            setattr(torch.Tensor, name, Replacement(original, call))


def _translate_classes(devices: Devices) -> None:
    translate, device, generator = devices.translate, torch.device, torch.Generator

    def new_device(*args: Any, **kwargs: Any) -> Any:
        is_index = len(args) == 1 and type(args[0]) is int
        return translate(device(*map(translate, args)) if is_index else device(*args, **kwargs))

    torch.device = stand_in(device, new_device)  # type: ignore[misc, assignment]
    builtins.script_as(torch.device, device)
    torch.Generator = stand_in(generator, lambda device="cpu": generator(translate(device)))  # type: ignore[misc, assignment]
    for owner, name, argument in (
        (torch.autocast, "__init__", "device_type"),
        (torch.amp.GradScaler, "__init__", "device"),
        (torch.serialization, "default_restore_location", "location"),
    ):
        setattr(owner, name, converting(getattr(owner, name), **{argument: translate}))


def _translate_for_the_host() -> None:
    """It has no streams to record, DDP refuses to be told of its devices, and FSDP1 must be."""
    torch.Tensor.record_stream = lambda self, stream: None  # type: ignore[method-assign, assignment, misc]
    dropping = partial(converting, device_ids=lambda _: None, output_device=lambda _: None)
    DistributedDataParallel.__init__ = dropping(DistributedDataParallel.__init__)  # type: ignore[method-assign]
    naming = partial(converting, device_id=lambda _: torch.device("cpu"))
    FullyShardedDataParallel.__init__ = naming(FullyShardedDataParallel.__init__)  # type: ignore[method-assign]


def _wait_for_ddps_broadcast(devices: Devices) -> None:
    """Lightning builds DDP on a stream that nothing waits for, and is slower than any device."""

    @wraps(build := DistributedDataParallel.__init__)
    def build_and_wait(*args: Any, **kwargs: Any) -> None:
        build(*args, **kwargs)
        devices.backend.current_stream().synchronize()

    DistributedDataParallel.__init__ = build_and_wait  # type: ignore[method-assign]
