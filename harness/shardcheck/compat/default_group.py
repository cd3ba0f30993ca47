"""Changing what the default process group is for a while. torch can only start or destroy it."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import storage_id, tree_leaves

_COLLECTIVE = re.compile("_?(all|barrier|broadcast|gather|reduce|scatter)")


@contextmanager
def as_default(group: dist.ProcessGroup) -> Iterator[None]:
    """Makes a group the default one in a block.

    Its members must be the first ranks, so that they keep their numbers.
    """
    default, made = c10d._get_default_group(), c10d._world.group_count
    c10d._update_default_pg(group)
    c10d._world.group_count = made * 10**6  # The other ranks will not count the groups made here.
    try:
        yield
    finally:
        c10d._update_default_pg(default)
        c10d._world.group_count = made


@contextmanager
def alone(device: torch.device) -> Iterator[dict[int, int]]:
    """Every group is this process alone, as its rank 0.

    Yields, for each storage that was all-reduced, the real size of the group.
    """
    lone, size, reduced = _lone_group(device), dist.ProcessGroup.size, {}

    def redirected(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            for tensor in tree_leaves(args[0]) if name.startswith("allreduce") else ():
                reduced[storage_id(tensor)] = size(group)
            return method(lone, *args, **kwargs)

        return collective

    with ExitStack() as stack:
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name in ("rank", "size") or _COLLECTIVE.match(name):
                value = redirected(name, method)
                stack.push(patches.replace(Reason.ONE_PROCESS, dist.ProcessGroup, name, value))
        ranks = c10d._world.pg_group_ranks
        stack.callback(ranks.update, dict(ranks))
        ranks.update({group: {0: 0} for group in ranks})
        for group, name in c10d._world.pg_names.items():  # Functional collectives go by name.
            stack.callback(_register, name, group)
            _register(name, lone)
        yield reduced


@cache
def _lone_group(device: torch.device) -> dist.ProcessGroup:
    store, kind = dist.HashStore(), dist.ProcessGroup.BackendType.GLOO
    group, gloo = dist.ProcessGroup(store, 0, 1), dist.ProcessGroupGloo(store, 0, 1, timedelta(1))
    group._set_default_backend(kind)
    for each in (torch.device("cpu"), device):
        group._register_backend(each, kind, gloo)
    return group


def _register(name: Any, group: dist.ProcessGroup) -> None:
    c10d._unregister_process_group(name)
    c10d._register_process_group(name, group)
