"""Process groups and their ops. torch has no public list of groups, and no hook on making one."""

import inspect
import math
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from importlib import import_module
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

FUNCTIONAL_MODULE = "torch.distributed._functional_collectives"
FUNCTIONAL_OPS = "_c10d_functional"
"""The namespace of `wait_tensor`, in which a functional collective blocks."""
_IN_ONE_PROCESS = ("fake", "threaded")
_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def groups() -> dict[dist.ProcessGroup, None]:
    """Every live group, oldest first."""
    return dict.fromkeys(c10d._world.pg_names)


def has_default_group() -> bool:
    """`is_initialized` is also true of a group that a test has half destroyed."""
    return dist.is_initialized() and dist.group.WORLD in c10d._world.pg_map


def ranks_of(group: dist.ProcessGroup) -> list[int] | None:
    """Returns a group's ranks, or None if it lives in one process or torch does not know it."""
    ranks = c10d._world.pg_group_ranks.get(group)
    if ranks is None or c10d._world.pg_map[group][0] in _IN_ONE_PROCESS:
        return None
    return sorted(ranks, key=ranks.__getitem__)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """Returns a group's own store, whose keys no other group sees."""
    return c10d._world.pg_map[group][1]


def name_new_groups_apart(store: dist.Store, serial: int) -> None:
    """Give the groups of this test names and store keys that no earlier test has used."""
    default = c10d._get_default_group()
    library, _ = c10d._world.pg_map[default]
    c10d._world.pg_map[default] = library, dist.PrefixStore(f"test{serial}", store)
    c10d._world.group_count = serial * 1000


def around_new_groups(
    watch: Callable[[str, str, list[int]], AbstractContextManager[None]],
) -> AbstractContextManager[Any]:
    """Make each real group inside `watch(op, name, ranks)`: its members wait for each other."""

    def new_group(
        original: Any, size: int, rank: int | None, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        library, _, name = args[:3]
        if rank is None or size == 1 or library in _IN_ONE_PROCESS:
            return original(size, rank, ranks, *args, **kwargs)
        op = "new_group" if ranks else "init_process_group"
        with watch(op, name, list(ranks or range(size))):
            return original(size, rank, ranks, *args, **kwargs)

    return patches.wrap(Reason.WAITS, c10d, "_new_process_group_helper", new_group)


def before_default_groups(tell: Callable[[dist.Store, int, int], object]) -> None:
    """Calls `tell` with the store, rank and size of each real default group.

    That happens before the group's members meet.
    """

    def new_group(
        original: Any, size: int, rank: int, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        library, store = args[:2]
        if not ranks and not dist.is_initialized() and library not in _IN_ONE_PROCESS:
            tell(store, rank, size)
        return original(size, rank, ranks, *args, **kwargs)

    patches.wrap(Reason.CHILDREN, c10d, "_new_process_group_helper", new_group)


def after_new_groups(tell: Callable[[dist.Store, bool], object]) -> None:
    """Calls `tell` with each new group's store, and whether it is the default group.

    Ranks outside it are told too.
    """

    def new_group(
        original: Any, size: int, rank: int, ranks: list[int], *args: Any, **kwargs: Any
    ) -> Any:
        is_default = not dist.is_initialized()
        made = original(size, rank, ranks, *args, **kwargs)
        tell(args[1], is_default)
        return made

    patches.wrap(Reason.CHILDREN, c10d, "_new_process_group_helper", new_group)


def around_rendezvous(meet: Callable[..., dist.Store]) -> None:
    """`meet(original, host, port, rank, size, ...)` makes the store of `env://` and `tcp://`."""
    module = sys.modules["torch.distributed.rendezvous"]
    patches.wrap(Reason.CHILDREN, module, "_create_c10d_store", meet)


def convert_everywhere(reason: Reason, name: str, **converters: Callable[[Any], Any]) -> None:
    """Modules have imported it by name. Where a vendor has put its own wrapper, that stays."""
    original = getattr(c10d, name)
    patches.convert(reason, c10d, name, **converters)
    for module in (dist, device_mesh):
        if (own := vars(module).get(name, getattr(c10d, name))) is getattr(c10d, name):
            continue
        if own is original:
            patches.replace(reason, module, name, getattr(c10d, name))
        else:
            patches.convert(reason, module, name, inspect.signature(original), **converters)


def start_default_group_when_needed(start: Callable[[], object]) -> None:
    """Calls `start` if code uses the default group before anything has made it."""

    def get(original: Callable[[], Any]) -> Any:
        if not dist.is_initialized():
            start()
        return original()

    for name in ("distributed.distributed_c10d", "nn.parallel.distributed"):
        patches.wrap(Reason.LAUNCH, import_module(f"torch.{name}"), "_get_default_group", get)


class Batching(Enum):
    """How a send or a receive is grouped with others."""

    NONE = auto()
    FIRST = auto()
    LATER = auto()
    """`FIRST` and `LATER` both stand for a call inside `batch_isend_irecv`."""
    UNKNOWN = auto()


def batching_of_this_call() -> Batching:
    """Finds out, from inside a kernel, whether this send or receive is part of a batch.

    Nothing tells an op of its batch, and over gloo there is only a loop.
    """
    frames = {
        frame.f_code.co_name: frame
        for frame, _ in islice(traceback.walk_stack(sys._getframe()), 32)
        if frame.f_code.co_filename == c10d.__file__
    }
    if batch := frames.get("batch_isend_irecv"):
        names = batch.f_locals
        return Batching.FIRST if names["p2p_op"] is names["p2p_op_list"][0] else Batching.LATER
    is_plain = frames.keys() & {"isend", "irecv"} and not c10d._world.pg_coalesce_state
    return Batching.NONE if is_plain else Batching.UNKNOWN


def number_of_results(op: torch._ops.OpOverload) -> int:
    return len(op._schema.returns)


def argument_names(op: torch._ops.OpOverload) -> list[str]:
    """A kernel gets its arguments by position only."""
    return [argument.name for argument in op._schema.arguments]


def reduce_op_name(boxed: Any) -> str:
    if hasattr(boxed, "op"):
        return _REDUCE_OPS[boxed.op()]
    # Older releases hide it from Python, so read the caller's, if it has one.
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 24):
        if frame.f_code.co_filename == c10d.__file__ and "opts" in frame.f_locals:
            return str(frame.f_locals["opts"].reduceOp.op.name)
    return ""


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> float:
    """Returns a group's time-out in seconds. It is infinite for a library that does not say."""
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return math.inf


def give_every_work_a_future() -> None:
    """NCCL has one for each call. Some of gloo's have none, and get one that is complete."""

    def get_future(original: Callable[..., Any], work: Any) -> Any:
        with suppress(RuntimeError):
            return original(work)
        work.wait()
        (future := torch.futures.Future[Any]()).set_result([])
        return future

    patches.wrap(Reason.CUDA, dist.Work, "get_future", get_future)
