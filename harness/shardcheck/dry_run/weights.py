"""Keeps a model's weights out of the host's memory, and off the disk."""

import os
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardcheck.backend.interface import DryDevice
from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import plain_parts, tree_leaves

_SKIPPED = "checkpoints were written without their large tensors, or not at all"


def keep_weights_empty(device: DryDevice, note: Callable[[str], object]) -> None:
    mapped: set[str] = set()

    def free(module: nn.Module, name: str, parameter: Any) -> None:
        if type(parameter) is nn.Parameter and parameter.is_cpu and not parameter.is_sparse:
            device.free_on_host(parameter.detach())

    def is_empty(value: Any) -> bool:
        return "none" in map(device.values, plain_parts(value))

    def load(original: Callable[..., Any], f: Any, *args: Any, **options: Any) -> Any:
        if can_map := isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            mapped.add(os.path.realpath(f))
        loaded = original(f, *args, **options | ({"mmap": True} if can_map else {}))
        for value in () if options.get("mmap") else filter(is_empty, tree_leaves(loaded)):
            if type(value) is torch.Tensor and value.is_cpu:  # The job reads it into its memory.
                device.free_on_host(value)
        return loaded

    def save(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **options: Any) -> None:
        # To truncate a mapped file would crash whatever reads its tensors, so a new one is made.
        if isinstance(f, str | os.PathLike) and (path := os.path.realpath(f)) in mapped:
            Path(path).unlink(missing_ok=True)
        if not any(map(is_empty, tree_leaves(obj))):
            return original(obj, f, *args, **options)
        note(_SKIPPED)
        with torch.serialization.skip_data():
            return original(obj, f, *args, **options)

    def save_file(original: Callable[..., Any], tensors: Any, *args: Any, **options: Any) -> None:
        if len(small := {k: t for k, t in tensors.items() if not is_empty(t)}) < len(tensors):
            note(_SKIPPED)
        original(small, *args, **options)

    def meet_only(_: object, *args: Any, **options: Any) -> Any:
        """Stands in for a distributed checkpoint, whose plan would need every rank's shards.

        The ranks still meet, which checks that all of them call it.
        """
        note(_SKIPPED)
        if dist.is_initialized() and not options.get("no_dist"):
            dist.barrier(options.get("process_group"))
        (done := Future[None]()).set_result(None)
        return done

    def gather_no_state(*_: Any, **options: Any) -> Any:
        """FSDP1 would look for the state of each parameter on ranks that do not run."""
        note("FSDP1 did not gather the optimizer's state, so that memory is not counted")
        dist.barrier(options.get("group"))
        return {"state": {}, "param_groups": []}

    def adapt_safetensors(module: Any) -> None:
        patches.wrap(Reason.DRY_RUN, module, "save_file", save_file)

    def adapt_checkpoint(package: Any) -> None:
        for module in (package, package.state_dict_saver):
            for name in ("save", "async_save", "save_state_dict"):
                patches.wrap(Reason.DRY_RUN, module, name, meet_only)

    register_module_parameter_registration_hook(free)
    patches.wrap(Reason.DRY_RUN, torch, "load", load)
    patches.wrap(Reason.DRY_RUN, torch, "save", save)
    for name in ("optim_state_dict", "full_optim_state_dict", "sharded_optim_state_dict"):
        patches.replace(
            Reason.DRY_RUN, FullyShardedDataParallel, name, staticmethod(gather_no_state)
        )
    register_post_import_hook(adapt_safetensors, "safetensors.torch")
    register_post_import_hook(adapt_checkpoint, "torch.distributed.checkpoint")
