"""PyTorch's helpers choose a device as they are imported. Have them choose the backend's.

Translation makes them take "cuda". That runs, but a test may compare the name with a tensor's.
"""

import re
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.adoption.adapters.adapter import patch
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.translation import Devices
from shardcheck.translation.wrapping import CudaAlias


def _utilities(devices: Devices, module: Any) -> None:
    def either(pattern: Any) -> Any:
        """An expected message names the device that the test asked for."""
        is_text = isinstance(pattern, str)
        return re.sub(r"\bcuda\b", f"(?:cuda|{devices.type})", pattern) if is_text else pattern

    def named(value: Any) -> Any:
        """Translates the device in an expected name, such as "rank:1/cuda:1"."""
        if type(value) is not str:
            return value
        return re.sub(r"\bcuda(:\d+)?\b", lambda name: devices.translate(name[0]), value)

    patches.convert(Reason.HARNESS, module.TestCase, "assertEqual", x=named, y=named)
    patches.convert(Reason.HARNESS, module.TestCase, "assertRaisesRegex", expected_regex=either)


def _fsdp(devices: Devices, module: Any) -> None:
    patch(module, DEVICE_TYPE=devices.type)


def _dtensor(devices: Devices, module: Any) -> None:
    patch(module, DEVICE_TYPE=devices.type)
    # It refuses a library that it has not heard of.
    library = property(lambda case: "gloo" if case.device_type == "cpu" else "nccl")
    patch(module.DTensorTestBase, backend=library)


def _sharded_tensor(devices: Devices, module: Any) -> None:
    """Adapts the helper of the sharded-tensor tests, which skips on any other library."""
    patch(module, dist=(view := ModuleType(dist.__name__)))
    vars(view).update(
        __getattr__=partial(getattr, dist),
        get_default_backend_for_device=lambda device: CudaAlias(
            devices.backend.collectives, "nccl"
        ),
    )


def _device_types(devices: Devices, module: Any) -> None:
    class OwnBase(module.DeviceTypeTestBase):
        """A base of device-type tests, for a device that PyTorch has none for."""

        device_type = devices.type

        @classmethod
        def get_primary_device(cls) -> str:
            return str(devices.own)

        @classmethod
        def get_all_devices(cls) -> list[str]:
            names = (f"{devices.type}:{index}" for index in range(devices.count))
            return list(dict.fromkeys([str(devices.own), *names]))

    own = {"cpu": module.CPUTestBase, "cuda": module.CUDATestBase}.get(devices.type, OwnBase)

    def bases(except_for: Any = None, only_for: Any = None, *_: Any, **__: Any) -> list[type]:
        """One, since the test runs once for each backend."""
        wanted, unwanted = _kinds(only_for), _kinds(except_for)
        if devices.type in unwanted:
            return []
        if not wanted or wanted & {devices.type, "cuda", "privateuse1"}:
            return [own]
        return [module.CPUTestBase] if "cpu" in wanted else []

    def translated(kinds: Any) -> Any:
        return (
            list(map(devices.translate, kinds))
            if isinstance(kinds, list)
            else devices.translate(kinds)
        )

    patch(module, get_desired_device_type_test_bases=bases)
    patches.convert(Reason.HARNESS, module.onlyOn, "__init__", device_type=translated)


def _kinds(given: Any) -> set[str]:
    return {
        torch.device(k).type if ":" in k else k
        for k in ([given] if isinstance(given, str) else given or ())
    }


choose_the_device: dict[str, Callable[[Devices, Any], None]] = {
    "common_utils": _utilities,
    "common_fsdp": _fsdp,
    "distributed._tensor.common_dtensor": _dtensor,
    "distributed._shard.sharded_tensor": _sharded_tensor,
    "common_device_type": _device_types,
}
