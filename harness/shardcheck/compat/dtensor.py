"""DTensor's and the meshes' caches. They outlive a test's groups, and have no public reset."""

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch.distributed import device_mesh
from torch.distributed.tensor import DTensor, _collective_utils, _random, _redistribute

from shardcheck.compat.c10d import groups


def clear_caches(device: torch.device) -> None:
    _clear_this_threads_caches()
    if device.type != "cpu":  # A device's backward has a thread of its own.
        with torch.enable_grad():
            leaf = torch.empty(0, device=device, requires_grad=True)
            leaf.register_hook(lambda _: _clear_this_threads_caches())
            leaf.backward(leaf.detach())


def _clear_this_threads_caches() -> None:
    propagator = DTensor._op_dispatcher.sharding_propagator
    for owner, name in (
        (propagator, "propagate_op_sharding"),
        (propagator.propagate_op_sharding, "cache"),  # Up to 2.9, its wrapper has no cache_clear.
        (propagator, "_propagate_tensor_meta_cached"),
        (propagator, "_propagate_tensor_meta"),
        (_redistribute, "_gen_transform_infos"),
        (_collective_utils.MeshTopoInfo, "build_from_mesh"),
    ):
        with suppress(AttributeError):
            getattr(owner, name).cache_clear()
    for clear in (
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None),
        getattr(_redistribute, "clear_redistribute_planner_cache", None),
    ):
        if clear:
            clear()
    _random._rng_tracker = None


def forget_meshes() -> None:
    """Up to torch 2.9, a global table keeps every mesh that was ever sliced."""
    for table in vars(device_mesh._mesh_resources).values():
        if isinstance(table, dict):
            table.clear()


def release_destroyed_groups(survivors: Iterable[object]) -> None:
    """torch 2.12 never frees a mesh that DTensor has used, nor so its groups' sockets."""
    for mesh in survivors:
        if issubclass(type(mesh), device_mesh.DeviceMesh):
            held, live = vars(mesh).get("_pg_registry", {}), groups()
            for name in [name for name, group in held.items() if group not in live]:
                del held[name]
