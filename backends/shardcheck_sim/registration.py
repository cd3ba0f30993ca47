"""Importing this makes `sim` torch's accelerator, for the life of the process."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from shardcheck import Unavailable
from shardcheck_sim import compat

if _owner := compat.outside_device():
    raise Unavailable(f"torch's one slot for an outside device is taken by {_owner}")
_module = import_module("shardcheck_sim.module")
_aten, _own = torch.library.Library("aten", "IMPL"), torch.library.Library("sim", "FRAGMENT")


def _as_one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with compat.without_autocast():
            return function(*args, **kwargs)

    return kernel


def _register(name: str, kernel: Callable[..., Any]) -> None:
    """Through an op of our own, so that it runs on the host, and its temporaries do not count."""
    _own.define(name + compat.signature_of(compat.operator("aten", name)))
    for key in ("CPU", "Meta"):
        _own.impl(name, _as_one_op(kernel), key)
    _aten.impl(name, _as_one_op(compat.operator("sim", name)), "PrivateUse1", allow_override=True)


def _register_kernels() -> None:
    from shardcheck_sim import attention, batch_norm, fft, products, recurrent, rms_norm

    for part in (attention, products, recurrent, rms_norm):
        for kernel in part.KERNELS:
            _register(kernel.__name__, kernel)
    for name, kernel in products.OVERLOADS.items():
        _register(name, kernel)
        _aten.impl(f"{name}_out", products.into_out(compat.operator("aten", name)), "PrivateUse1")
    for kernel in batch_norm.KERNELS:
        _aten.impl(kernel.__name__, _as_one_op(kernel), "PrivateUse1")
    for name in recurrent.LAYERS:
        _aten.impl(name, recurrent.as_cudnn(compat.operator("aten", name)), "AutogradPrivateUse1")
    for name in fft.TRANSFORMS:
        _aten.impl(name, fft.as_cufft(compat.operator("aten", name)), "AutogradPrivateUse1")


torch.utils.rename_privateuse1_backend("sim")
compat.register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()
torch.get_device_module.cache_clear()
dist.Backend.default_device_backend_map["sim"] = "gloo"
dist.Backend.backend_capability["gloo"].append("sim")
torch.backends.mha.set_fastpath_enabled(False)  # It needs nested tensors, which sim lacks.
_register_kernels()
