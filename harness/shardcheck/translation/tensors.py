"""Everything that takes a device: factories, `to`, `torch.device` and a few classes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from shardcheck.compat import builtins, host_kernels, patches
from shardcheck.compat.patches import Reason, stand_in
from shardcheck.translation import host
from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import is_read_by_a_user
from shardcheck.world.journal import caller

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
_replace = partial(patches.replace, Reason.CUDA)
_wrap = partial(patches.wrap, Reason.CUDA)
_convert = partial(patches.convert, Reason.CUDA)


def translate_tensors(devices: Devices, is_script: bool) -> None:
    def is_cuda(tensor: torch.Tensor) -> bool:
        return tensor.device.type == (devices.type if is_read_by_a_user() else "cuda")

    def type_name(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Megatron knows a parameter's dtype by this name."""
        if args and (name := str(getattr(args[0], "name", args[0]))).startswith("torch.cuda."):
            return tensor.to(devices.type, getattr(torch, name.rpartition(".")[2]).dtype)
        found = original(tensor, *args, **kwargs)
        is_ours = isinstance(found, str) and tensor.device.type == devices.type
        return (
            f"torch.cuda.{found.rpartition('.')[2]}" if is_ours and not tensor.is_sparse else found
        )

    def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
        devices.changes["pin_memory() only copied"] = None
        return tensor.clone()

    _translate_functions(devices)
    _translate_classes(devices)
    if devices.type != "cuda":
        _replace(torch.Tensor, "is_cuda", property(is_cuda))
        _wrap(torch.Tensor, "type", type_name)
        if devices.backend.simulated or not is_script:
            _answer_to_cuda(devices)
    if devices.is_host:
        _translate_for_the_host()
    if not devices.backend.has("pinned_memory"):
        _replace(torch.Tensor, "pin_memory", pin_memory)


def _answer_to_cuda(devices: Devices) -> None:
    """Makes `x.device.type == "cuda"` true wherever `x.is_cuda` is."""
    kind, own, alias = type(devices.own), devices.type, devices.alias(devices.type, "cuda")
    real_type = vars(kind)["type"].__get__

    def read_type(device: torch.device) -> str:
        found: str = real_type(device)
        return alias if found == own and is_read_by_a_user() else found

    def spelling(real: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
        def spell(device: torch.device) -> str:
            is_told = real_type(device) == own and is_read_by_a_user()
            return real(device).replace(own, "cuda") if is_told else real(device)

        return spell

    _replace(kind, "type", property(read_type))
    for name in ("__str__", "__repr__") if devices.backend.simulated else ():
        _replace(kind, name, spelling(vars(kind)[name]))


def _translate_functions(devices: Devices) -> None:
    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = devices.translate(kwargs["device"])
        made = original(*args, **kwargs)
        if not (devices.is_host and devices.touched) and builtins.holds_data(made):
            devices.note(made)
        return made

    def move(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if devices.loaded and builtins.holds_data(tensor):
            devices.note(tensor)
        return make(original, tensor, *map(devices.translate, args[:1]), *args[1:], **kwargs)

    def cuda(
        _: object, tensor: Any, device: Any = None, non_blocking: bool = False, **more: Any
    ) -> Any:
        target = devices.type if device is None else device
        return tensor.to(target, non_blocking=non_blocking, **more)

    def to(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Translates the device of `Module.to`, which parses an index before any tensor moves."""
        kwargs |= {"device": devices.translate(kwargs["device"])} if "device" in kwargs else {}
        return original(module, *map(devices.translate, args[:1]), *args[1:], **kwargs)

    _wrap(nn.Module, "to", to)
    for name in _FACTORIES:
        original = getattr(torch, name)
        _wrap(torch, name, make)
        builtins.compile_as(getattr(torch, name), original)
    methods = dict.fromkeys(_METHODS, make) | dict.fromkeys(("to", devices.type), move)
    for name, call in (methods if devices.type == "cuda" else methods | {"cuda": cuda}).items():
        if hasattr(torch.Tensor, name):
            _wrap(torch.Tensor, name, call)


def _translate_classes(devices: Devices) -> None:
    translate, device, generator = devices.translate, torch.device, torch.Generator

    def new_device(*args: Any, **kwargs: Any) -> Any:
        is_index = len(args) == 1 and type(args[0]) is int
        return translate(device(*map(translate, args)) if is_index else device(*args, **kwargs))

    def restore(original: Callable[..., Any], storage: Any, location: str) -> Any:
        restored = original(storage, translate(location))
        if restored.device.type == devices.type and restored.device != devices.own:
            if not devices.loaded:
                _wrap(torch.Tensor, "copy_", copy)
            devices.loaded.setdefault(restored.device, caller())
        return restored

    def copy(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        for source in filter(builtins.holds_data, args[:1]):
            devices.note(source)
        return original(tensor, *args, **kwargs)

    _replace(torch, "device", stand_in(device, new_device))
    builtins.script_as(torch.device, device)
    _replace(
        torch, "Generator", stand_in(generator, lambda device="cpu": generator(translate(device)))
    )
    _wrap(torch.serialization, "default_restore_location", restore)


def _translate_for_the_host() -> None:
    """Adapts torch to the host.

    There are no streams to record. DDP refuses to be told of a CPU device, and FSDP1 must be.
    """
    _replace(torch.Tensor, "record_stream", lambda self, stream: None)
    _convert(
        DistributedDataParallel, "__init__", device_ids=lambda _: None, output_device=lambda _: None
    )
    _convert(FullyShardedDataParallel, "__init__", device_id=lambda _: torch.device("cpu"))
    _replace(nn.SyncBatchNorm, "forward", host.sync_batch_norm)
    host_kernels.accept_what_cuda_does()
