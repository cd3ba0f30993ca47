"""Process groups and meshes: "nccl" becomes the backend's library. Any other name is kept."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d, rpc

from shardcheck.compat import c10d, patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.translation.cuda import missing
from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import is_read_by_a_user, overlay

_FLAT_BUFFERS = {
    **dict.fromkeys(
        ("all_gather_into_tensor", "all_gather_single"), ("output_tensor", "input_tensor")
    ),
    **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), ("output", "input")),
}


class _AsyncSaves:
    """Under "cpu:gloo,cuda:nccl", a save's thread has gloo to itself. Here it gets a group."""

    def __init__(self) -> None:
        self.has_a_library_for_the_host = False
        self._groups = WeakKeyDictionary[Any, Any]()
        register_post_import_hook(self._adapt, "torch.distributed.checkpoint")

    def _adapt(self, package: Any) -> None:
        for module in (package, package.state_dict_saver):
            patches.convert(Reason.CUDA, module, "async_save", process_group=self._group)

    def _group(self, given: Any) -> Any:
        if given is not None or not (self.has_a_library_for_the_host and dist.is_initialized()):
            return given
        if dist.group.WORLD not in self._groups:
            self._groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        return self._groups[dist.group.WORLD]


class _NcclOptions:
    """Stands for NCCL's options.

    They only tune it, so another library's group is made without them.
    """

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


def translate_groups(devices: Devices, is_script: bool) -> None:
    _translate_arguments(devices, is_script)
    if devices.is_host:
        c10d.give_every_work_a_future()
    _answer_for_nccl(devices, is_script)


def _translate_arguments(devices: Devices, is_script: bool) -> None:
    backend, saves = devices.backend, _AsyncSaves()

    def is_replaced(name: str) -> bool:
        """torch is replacing its own backend for NCCL with torchcomms', which is "nccl2"."""
        return name == "nccl" or (name == "nccl2" and backend.collectives != "nccl")

    def library(name: Any) -> Any:
        if not isinstance(name, str):
            return name
        if is_replaced(name.lower()):
            return backend.group_backend()
        if ":" not in name:
            return name
        pairs = (pair.partition(":") for pair in name.lower().split(","))
        libraries = {
            devices.translate(kind): backend.collectives if is_replaced(given) else given
            for kind, _, given in pairs
        }
        if devices.is_host and len(libraries) == 1:
            return libraries.popitem()[1]
        return ",".join(map(":".join, libraries.items()))

    def own_library(name: Any) -> Any:
        """Left to itself, torch takes the library of the accelerator that it was built for."""
        if len({pair.partition(":")[2] for pair in str(name).split(",")}) > 1:
            saves.has_a_library_for_the_host = True
        if name is None and is_script and backend.simulated:  # It may be meant for the host.
            return f"cpu:gloo,{devices.type}:gloo"
        built_for = torch.accelerator.current_accelerator() or torch.device("cpu")
        usual = dist.Backend.default_device_backend_map.get(built_for.type)
        return library("nccl" if name is None and usual != backend.collectives else name)

    def bound(device: Any) -> Any:
        return None if devices.is_host else devices.translate(device)

    def tuning(options: Any) -> Any:
        return None if isinstance(options, _NcclOptions) else options

    def flat(tensor: Any) -> Any:
        return tensor.view(-1) if tensor.ndim != 1 and tensor.is_contiguous() else tensor

    def indices(given: Any) -> Any:
        return None if devices.is_host else given and list(map(devices.translate, given))

    for name, converters in (
        ("init_process_group", {"backend": own_library, "device_id": bound, "pg_options": tuning}),
        ("new_group", {"backend": library, "device_id": bound, "pg_options": tuning}),
        ("barrier", {"device_ids": indices}),
    ):
        c10d.convert_everywhere(Reason.CUDA, name, **converters)
    is_gloo = backend.collectives == "gloo" and not backend.simulated
    for name, arguments in _FLAT_BUFFERS.items() if is_gloo else ():
        if hasattr(distributed_c10d, name):  # NCCL takes them in any shape, and gloo does not.
            c10d.convert_everywhere(Reason.CUDA, name, **dict.fromkeys(arguments, flat))
    patches.convert(Reason.CUDA, device_mesh.DeviceMesh, "__init__", device_type=devices.translate)

    if devices.type != "cuda" and rpc.is_available():  # It maps no other device, and needs no map.
        patches.replace(
            Reason.CUDA, rpc.TensorPipeRpcBackendOptions, "set_device_map", lambda *_: None
        )
    elif devices.is_shared and rpc.is_available():
        refusal = missing("RPC's map between two cards", devices)
        patches.replace(Reason.CUDA, rpc.TensorPipeRpcBackendOptions, "set_device_map", refusal)


def _answer_for_nccl(devices: Devices, is_script: bool) -> None:
    backend, is_available = devices.backend, dist.is_backend_available
    answers: dict[str, Any] = {
        "is_nccl_available": lambda: True,
        "is_backend_available": lambda name: name.lower() == "nccl" or is_available(name),
    }
    if backend.collectives != "nccl":
        answers["ProcessGroupNCCL"] = missing("torch.distributed.ProcessGroupNCCL", devices)
        answers["ProcessGroupNCCL"].Options = _NcclOptions
    if backend.simulated or (backend.collectives != "nccl" and not (is_script or devices.is_host)):
        answers["get_backend"] = _answer_to_nccl(devices)
    for module in (dist, distributed_c10d):
        overlay(module, answers)


def _answer_to_nccl(devices: Devices) -> Callable[..., str]:
    """Code chooses by a group's library whether its tensors go to the device."""
    get_backend, get_name, backend = dist.get_backend, dist.ProcessGroup.name, devices.backend
    own, pair = backend.group_backend(), f"{devices.type}:{backend.collectives}"

    def library(group: Any = None) -> str:
        found = str(get_backend(group))
        cudas = "nccl" if found == own else found.replace(pair, "cuda:nccl")
        return found if found == cudas else devices.alias(found, cudas)

    def name(group: Any) -> str:
        is_own = is_read_by_a_user() and group in c10d.groups() and get_backend(group) == own
        return devices.alias(get_name(group), "nccl") if is_own else get_name(group)

    patches.replace(Reason.CUDA, dist.ProcessGroup, "name", name)
    return library
