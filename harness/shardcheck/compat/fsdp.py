"""FSDP2's state. Its public interface sets policies and options, and reads none of them back."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.utils import _apply_to_tensors

from shardcheck.compat.modules import clean_name
from shardcheck.compat.tensors import tree_leaves

UNIT_METHODS = ("unshard", "post_backward")
"""The methods in which FSDP2 communicates on behalf of a unit."""
IMPLEMENTATION = "torch.distributed.fsdp._fully_shard"
"""The package of the classes that tests patch to observe FSDP2."""


@dataclass
class Unit:
    """What one `fully_shard` call made: modules whose parameters are gathered together."""

    modules: dict[str, Any]
    parameters: list[str]
    policy: MixedPrecisionPolicy
    groups: list[Any]

    @property
    def name(self) -> str:
        return ", ".join(name or "the root" for name in self.modules)

    @property
    def mesh_dimensions(self) -> int:
        """How many of a parameter's first dimensions are FSDP2's own."""
        return self.groups[0].mesh_info.mesh.ndim if self.groups else 0

    def setting(self, name: str) -> Any:
        """What a `set_...` method of `FSDPModule` stored, or None if this torch has no such."""
        return getattr(self.groups[0], name, None) if self.groups else None


def units(model: nn.Module, names: dict[nn.Module, str] | None = None) -> list[Unit]:
    """`names` has the modules to look at, if they are not simply the model's."""
    names = names or {module: clean_name(name) for name, module in model.named_modules()}
    found: dict[Any, Unit] = {}
    for module, name in names.items():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            if groups is None:
                groups = [state._fsdp_param_group] if state._fsdp_param_group else []
            owners = [param._module_info for group in groups for param in group.fsdp_params]
            held = [
                f"{names[o.module]}.{o.param_name}".lstrip(".") for o in owners if o.module in names
            ]
            found.setdefault(state, Unit({}, held, state._mp_policy, groups)).modules[name] = module
    return list(found.values())


def sharded_parameters(unit: Unit) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Yields a unit's sharded parameters, each with its module and attribute.

    The attribute holds the gathered copy while that exists.
    """
    for param in (param for group in unit.groups for param in group.fsdp_params):
        info = param._module_info
        places = zip(info.shared_modules, info.shared_param_names, strict=True)
        for module, attribute in ((info.module, info.param_name), *places):
            yield module, attribute, param.sharded_param


def shards_of(unit: Unit) -> int:
    return getattr(unit.groups[0].mesh_info, "shard_mesh_size", 1) if unit.groups else 1


def averaging_ranks(unit: Unit) -> list[int]:
    return [r for g in unit.groups[:1] for r in g.mesh_info.mesh.mesh.flatten().tolist()]


def gathered_parameters(unit: Unit) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors whose storage FSDP2 frees and refills."""
    params = [param for group in unit.groups for param in group.fsdp_params]
    for name, param in zip(unit.parameters, params, strict=False):
        for tensor in param.all_gather_outputs:
            yield name, tensor


def unit_of_frame(frame: FrameType) -> str:
    """The unit that a frame of `UNIT_METHODS` serves; empty for another method of that name."""
    if not frame.f_code.co_filename.endswith("_param_group.py"):
        return ""
    group = frame.f_locals["self"]
    if group._module_fqn is None:  # Names are given at the first forward.
        return type(group.modules[0]).__name__.removeprefix("FSDP")
    return clean_name(group._module_fqn) or "root"


def parameters_in_hand(frame: FrameType) -> dict[torch.Tensor, str]:
    """One, or a unit's, in a frame of FSDP2's own. They have names from the first forward on."""
    if not frame.f_globals.get("__name__", "").startswith(IMPLEMENTATION):
        return {}
    own = frame.f_locals
    if frame.f_code.co_name in ("_verify_managed_param", "_init_sharded_param"):
        return {own["param"]: ""}
    params = own.get("fsdp_params") or getattr(own.get("self"), "fsdp_params", [own.get("self")])
    return {p.sharded_param: p._param_fqn or "" for p in params if hasattr(p, "sharded_param")}


def hookable_tensors(output: Any) -> list[torch.Tensor]:
    """The tensors of a forward's output on which this torch's FSDP2 puts its backward hook."""
    state = sys.modules[f"{IMPLEMENTATION}._fsdp_state"]
    if collect := getattr(state, "collect_grad_tensors", None):
        return list(collect(output))
    leaves = tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def map_as_casts_do(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Which containers FSDP2 looks into, and so copies, decides what a model computes."""
    return _apply_to_tensors(change, value)
