"""Every private name of torch that the harness uses, and every difference between releases."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, _collective_utils, _random, _redistribute

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def clean_name(name: str) -> str:
    """A module's or parameter's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


@dataclass
class Unit:
    """One `fully_shard` call."""

    modules: dict[str, Any]
    parameters: list[str]
    policy: MixedPrecisionPolicy
    groups: list[Any]

    @property
    def name(self) -> str:
        return ", ".join(name or "the root" for name in self.modules)

    def setting(self, name: str) -> Any:
        """What a `set_...` method of `FSDPModule` stored, or None if this torch has no such."""
        return getattr(self.groups[0], name, None) if self.groups else None


def units(model: nn.Module) -> list[Unit]:
    names = {module: clean_name(name) for name, module in model.named_modules()}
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


def gathered_parameters(unit: Unit) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors whose storage FSDP2 frees and refills."""
    params = [param for group in unit.groups for param in group.fsdp_params]
    for name, param in zip(unit.parameters, params, strict=False):
        for tensor in param.all_gather_outputs:
            yield name, tensor


UNIT_METHODS = ("unshard", "post_backward")
"""Where FSDP2 communicates on behalf of a unit."""


def unit_of_frame(frame: FrameType) -> str:
    """The unit that a frame of one of those serves; empty for another method of that name."""
    if not frame.f_code.co_filename.endswith("_param_group.py"):
        return ""
    group = frame.f_locals["self"]
    if group._module_fqn is None:  # Names are given at the first forward.
        return type(group.modules[0]).__name__.removeprefix("FSDP")
    return clean_name(group._module_fqn) or "root"


_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def reduce_op_name(boxed: Any) -> str:
    if hasattr(boxed, "op"):
        return _REDUCE_OPS[boxed.op()]
    # Older releases hide it from Python, so read the caller's, if it has one.
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 8):
        if frame.f_code.co_filename == c10d.__file__ and "opts" in frame.f_locals:
            return str(frame.f_locals["opts"].reduceOp.op.name)
    return ""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def groups() -> dict[Any, None]:
    return dict.fromkeys(c10d._world.pg_names)


def ranks_of(group: dist.ProcessGroup) -> list[int] | None:
    """None for a group that is fake, or unknown to `torch.distributed`."""
    ranks = c10d._world.pg_group_ranks.get(group)
    if ranks is None or c10d._world.pg_map[group][0] == "fake":
        return None
    return sorted(ranks, key=ranks.__getitem__)


def name_new_groups_apart(store: dist.Store, serial: int) -> None:
    """Give the groups of this test names and store keys that no earlier test has used."""
    default = c10d._get_default_group()
    library, _ = c10d._world.pg_map[default]
    c10d._world.pg_map[default] = library, dist.PrefixStore(f"test{serial}", store)
    c10d._world.group_count = serial * 1000


def clear_caches(device: torch.device) -> None:
    if torch._dynamo.convert_frame.input_codes.seen:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    _clear_dtensor_caches()
    if device.type != "cpu":  # Those caches are per thread, and a device's backward has its own.
        with torch.enable_grad():
            leaf = torch.empty(0, device=device, requires_grad=True)
            leaf.register_hook(lambda _: _clear_dtensor_caches())
            leaf.backward(leaf.detach())


def _clear_dtensor_caches() -> None:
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
    for table in vars(torch.distributed.device_mesh._mesh_resources).values():
        if isinstance(table, dict):
            table.clear()


def release_destroyed_groups(survivors: Iterable[object]) -> None:
    """torch 2.12 never frees a mesh that DTensor has used, nor so its groups' sockets."""
    for mesh in survivors:
        if issubclass(type(mesh), torch.distributed.device_mesh.DeviceMesh):
            held, live = vars(mesh).get("_pg_registry", {}), groups()
            for name in [name for name, group in held.items() if group not in live]:
                del held[name]


def compiler_settings(module_name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """How to read and write all overrides of a config module such as `torch._dynamo.config`."""
    config: Any = sys.modules[module_name]
    entries = list(config._config.values())

    def forget_summaries() -> None:
        """The module caches a hash and a dict of its settings."""
        if hasattr(config, "_hash_dirty_var"):
            config._hash_dirty_var.set(True)
            config._get_dict_dirty_keys_var.set(None)
        else:
            config._is_dirty = True

    if isinstance(entries[0].user_override, ContextVar):
        unset = {entry.user_override: Context().run(entry.user_override.get) for entry in entries}

        def read_variables() -> dict[Any, Any]:
            """A context lists the few that were ever set, of many hundreds."""
            ever_set = copy_context().items()
            return {key: value for key, value in ever_set if unset.get(key, value) is not value}

        def write_variables(values: dict[Any, Any]) -> None:
            for variable in read_variables() | values:
                variable.set(values.get(variable, unset[variable]))
            forget_summaries()

        return read_variables, write_variables

    def write_entries(values: list[Any]) -> None:
        for entry, value in zip(entries, values, strict=True):
            entry.user_override = value
        forget_summaries()

    return lambda: [entry.user_override for entry in entries], write_entries


def global_hooks() -> dict[str, dict[Any, Any]]:
    modules = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    return {
        name.strip("_").replace("_", " "): value
        for module in modules
        for name, value in vars(module).items()
        if name.startswith("_global_") and name.endswith("_hooks")
    }


def active_modes() -> list[str]:
    """Contexts that a test entered and never left."""
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    names = [type(mode).__name__ for mode in modes if mode is not _default_device_context()]
    names += ["inference_mode"] if torch.is_inference_mode_enabled() else []
    names += (
        ["saved_tensors_hooks"] if torch._C._autograd._top_saved_tensors_default_hooks(True) else []
    )
    return names


def _default_device_context() -> Any:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def default_device() -> torch.device | None:
    context = _default_device_context()
    return context.device if context else None


def set_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # In torch 2.8, `get_default_device` raises on the None that this leaves.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


def patch_as_first_use_would() -> None:
    """torch patches itself on first use of the compiler, which would look like a test's leak."""
    torch._dynamo.mutation_guard.install_generation_tagging_init()
    torch._dynamo.eval_frame.TorchPatcher.patch()


def prepare_for_groups(ops: Iterable[str]) -> None:
    """Do before the fork what each rank would do as it joins, copying the pages involved."""
    torch._dynamo.trace_rules.clear_lru_cache()
    for name in ops:
        with suppress(AttributeError):
            getattr(torch.ops.c10d, name).default  # noqa: B018


def shorten_remembered_stacks() -> None:
    """Seeding and DTensor's shape rules keep the stack for rare errors, and pytest's is deep."""
    shallow = ModuleType("traceback")
    vars(shallow).update(vars(traceback), format_stack=_format_stack, extract_stack=_extract_stack)
    for module in (torch.cuda, torch.xpu, torch.mtia, torch._subclasses.fake_tensor):
        if vars(module).get("traceback") is traceback:
            vars(module)["traceback"] = shallow


def _extract_stack(f: FrameType | None = None, limit: int = 5) -> traceback.StackSummary:
    """It reads no file until it is shown."""
    frames = [*islice(traceback.walk_stack(f or sys._getframe(1)), limit)]
    return traceback.StackSummary(
        traceback.FrameSummary(at.f_code.co_filename, line, at.f_code.co_name, lookup_line=False)
        for at, line in reversed(frames)
    )


def _format_stack(f: FrameType | None = None, limit: int = 5) -> list[str]:
    stack = _extract_stack(f or sys._getframe(1), limit)
    return [f'  File "{at.filename}", line {at.lineno}, in {at.name}\n' for at in stack]


_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]


def precision() -> tuple[Any, ...]:
    """The flags of torch 2.8, and the finer ones that came later. Mixing them makes reads raise."""
    old: list[Any] = []
    for read in (torch.get_float32_matmul_precision, torch._C._get_cudnn_allow_tf32):
        try:
            old.append(read())
        except RuntimeError:
            old.append(None)
    read_fine = getattr(torch._C, "_get_fp32_precision_getter", None)
    return (*old, [read_fine(*key) for key in _PRECISIONS] if read_fine else [])


def set_precision(flags: tuple[Any, ...]) -> None:
    matmul, cudnn, fine = flags
    if matmul is not None:
        torch.set_float32_matmul_precision(matmul)
    if cudnn is not None:
        torch._C._set_cudnn_allow_tf32(cudnn)
    for key, value in zip(_PRECISIONS, fine, strict=False):
        torch._C._set_fp32_precision_setter(*key, value)


def hookable_tensors(output: Any) -> list[torch.Tensor]:
    """The tensors of a forward's output on which this torch's FSDP2 puts its backward hook."""
    state = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_state"]
    if collect := getattr(state, "collect_grad_tensors", None):
        return list(collect(output))
    leaves = torch.utils._pytree.tree_leaves(output)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def print_freed_tensors_safely() -> None:
    """FSDP frees a parameter's storage in place. Printing it, as a traceback does, segfaults."""
    describe = torch._tensor_str._str

    def describe_safely(tensor: torch.Tensor, **options: Any) -> str:
        with suppress(RuntimeError):  # Some kinds of tensor have no storage to ask.
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
            if plain and tensor.numel() and not tensor.untyped_storage().nbytes():
                return f"tensor(<freed storage>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
        return str(describe(tensor, **options))

    torch._tensor_str._str = describe_safely  # type: ignore[assignment]
