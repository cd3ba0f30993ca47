"""The one module of the suites that touches torch's private names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import pytest
import torch
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_common, _fsdp_param_group
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import placement_types
from torch.distributed.tensor.experimental import _attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

StridedShard: Any = placement_types._StridedShard
ShardPlacementResult: Any = getattr(_fsdp_common, "ShardPlacementResult", None)
TrainingState = _fsdp_common.TrainingState
wrapper_subclass = torch.Tensor._make_wrapper_subclass
compiled_autograd = torch._dynamo.compiled_autograd._enable
old_premul_sum = getattr(torch.distributed, "_make_nccl_premul_sum", None)
scoped_library = torch.library._scoped_library
lookup_compiler = torch._dynamo.lookup_backend
default_store = torch.distributed.distributed_c10d._get_default_store
plain_dispatch = torch._C.DisableTorchFunctionSubclass
set_logs = torch._logging.set_logs
dynamo_counters = torch._dynamo.utils.counters


@contextmanager
def forcing_sum_reduction(wanted: bool) -> Iterator[None]:
    """Make `set_force_sum_reduction_for_comms(True)` the default of every new unit."""
    original = _fsdp_param_group.FSDPParamGroup.__init__

    def initialise(group: Any, *args: Any, **kwargs: Any) -> None:
        original(group, *args, **kwargs)
        group.force_sum_reduction_for_comms = True

    with pytest.MonkeyPatch.context() as patch:
        if wanted:
            patch.setattr(_fsdp_param_group.FSDPParamGroup, "__init__", initialise)
        yield


@contextmanager
def after_each_reshard(note: Callable[[Any], object]) -> Iterator[None]:
    """Call `note(module)` whenever a unit frees its gathered parameters."""
    original = _fsdp_param_group.FSDPParamGroup.reshard

    def reshard(group: Any) -> None:
        was_gathered = group.is_unsharded
        original(group)
        if was_gathered and not group.is_unsharded:
            note(group.modules[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_fsdp_param_group.FSDPParamGroup, "reshard", reshard)
        yield


def state_of(module: Any) -> Any:
    return fully_shard.state(module)  # type: ignore[attr-defined]


def group_of(module: Any) -> Any:
    return state_of(module)._fsdp_param_group


def default_reduce_ops(group: Any) -> tuple[Any, ...]:
    """For the reduce-scatter, and for the all-reduce."""
    return _fsdp_collectives._get_gradient_divide_factors(group, None, torch.float32)[2:]


def roots_among(root: Any) -> list[tuple[Any, bool]]:
    """Each unit that the root knows of, in its order, and whether it takes itself for a root."""
    return [(state._modules[0], state._is_root) for state in state_of(root)._state_ctx.all_states]


def parameter_names(module: Any) -> list[str]:
    return [parameter._param_fqn for parameter in group_of(module).fsdp_params]


def gather_asynchronously(root: Any) -> None:
    root._set_unshard_async_op(True)


def own_buffer_limit(module: Any) -> int:
    return int(group_of(module).reduce_scatter_max_input_buffers)


def members_yet_to_run(module: Any) -> set[Any]:
    return set(state_of(module)._modules_to_run_forward)


def dynamo_takes_for_sharded(module: Any) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def training_state(group: Any) -> Any:
    return group._training_state


def on_mesh(placement: Any, mesh: DeviceMesh) -> Any:
    """A `shard_placement_fn` result that sends a parameter to a mesh of its own."""
    if mesh.ndim == 1:
        info = _fsdp_common.FSDPMeshInfo(mesh, shard_mesh_dim=0)
    else:
        info = _fsdp_common.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    return ShardPlacementResult(placement, info)


def on_named_dimensions(placement: Any, mesh: DeviceMesh, dims: Any) -> Any:
    describe = import_module("torch.distributed.fsdp._fully_shard._fsdp_init")._get_mesh_info
    return ShardPlacementResult(placement, describe(mesh, dims))


def spec_dtype(tensor: Any) -> torch.dtype:
    return tensor._spec.tensor_meta.dtype


def local_object(tensor: Any) -> Any:
    """The very object that holds a DTensor's shard, not a view of it."""
    return tensor._local_tensor


def ignore_in_ddp(model: Any, names: list[str]) -> None:
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, names
    )


def files_traced_by_dynamo() -> set[str]:
    codes = (code() for code in torch._dynamo.convert_frame.input_codes.seen)
    return {code.co_filename for code in codes if code}


def flat_parameter(fsdp1: Any) -> Any:
    return fsdp1._flat_param


def library_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


@contextmanager
def ring_options(is_balanced: bool, rotation: str) -> Iterator[None]:
    """Only the rotation has a public setter, and that cannot be read back."""
    options = _attention._cp_options
    before = dict(vars(options))
    options.enable_load_balance = is_balanced
    _attention.set_rotate_method(rotation)
    try:
        yield
    finally:
        vars(options).update(before)


context_parallel_unshard = _attention.context_parallel_unshard
all_to_all_with_gradient = _functional_collectives.all_to_all_single_autograd


def flatten(mesh: DeviceMesh) -> DeviceMesh:
    """Training frameworks all use it, and DTensor then takes one collective for several."""
    return mesh._flatten()


@contextmanager
def unwaited_transfers() -> Iterator[tuple[list[Any], set[Any]]]:
    """The sends and receives that a pipeline schedule issues, and those not yet waited for."""
    issued, pending, issue = list[Any](), set[Any](), schedules._batch_p2p

    class Transfer:
        def __init__(self, work: Any) -> None:
            issued.append(work)
            pending.add(self)
            self._work = work

        def wait(self) -> None:
            pending.discard(self)
            self._work.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedules, "_batch_p2p", lambda *a, **k: list(map(Transfer, issue(*a, **k))))
        yield issued, pending
