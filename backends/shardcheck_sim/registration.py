"""Importing this makes `sim` torch's accelerator, for the life of the process."""

from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from shardcheck import Unavailable
from shardcheck_sim import attention, batch_norm, compat, histogram, rms_norm

_LOWER_PRECISION = (
    *(
        "linear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "scaled_dot_product_attention",
    ),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input"),
)
_FLOAT32 = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "exp", "log", "rsqrt"),
    *("pow.Tensor_Scalar", "sum", "sum.dim_IntList", "mse_loss", "l1_loss", "nll_loss"),
)


def _autocasting(name: str, lowers: bool) -> Any:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != "sim" or not tensor.is_floating_point() or tensor.itemsize == 8:
            return tensor
        return tensor.to(torch.get_autocast_dtype("sim") if lowers else torch.float32)

    @torch.compiler.disable
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with compat.without_autocast():
            args, kwargs = compat.tree_map_only(torch.Tensor, cast, (args, kwargs))
            return op(*args, **kwargs)

    return kernel


def _as_one_op(function: Any) -> Any:
    @torch.compiler.disable
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with compat.without_autocast():
            return function(*args, **kwargs)

    return kernel


def _register(kernel: Any) -> None:
    """Through an op of our own, so that it runs on the host, and its temporaries do not count."""
    name = kernel.__name__
    _own.define(name + compat.signature_of(getattr(torch.ops.aten, name).default))
    for key in ("CPU", "Meta"):
        _own.impl(name, _as_one_op(kernel), key)
    _libraries[0].impl(
        name, _as_one_op(getattr(getattr(torch.ops, _own.ns), name).default), "PrivateUse1"
    )


if _owner := compat.outside_device():
    raise Unavailable(f"torch's one slot for an outside device is taken by {_owner}")
_module = import_module("shardcheck_sim.module")
torch.utils.rename_privateuse1_backend("sim")
compat.register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()
torch.get_device_module.cache_clear()
dist.Backend.default_device_backend_map["sim"] = "gloo"
dist.Backend.backend_capability["gloo"].append("sim")

_libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _name in (*_LOWER_PRECISION, *_FLOAT32):
    _libraries[0].impl(_name, _autocasting(_name, _name in _LOWER_PRECISION), compat.AUTOCAST.name)
_own = torch.library.Library("sim", "FRAGMENT")
for _kernel in (*attention.KERNELS, *histogram.KERNELS, *rms_norm.KERNELS):
    _register(_kernel)
for _kernel in batch_norm.KERNELS:
    _libraries[0].impl(_kernel.__name__, _as_one_op(_kernel), "PrivateUse1")
if not compat.autocast_has_fallback():
    _libraries[1].fallback(torch.library.fallthrough_kernel, compat.AUTOCAST.name)
