"""Rank 0's process often serves the store. NCCL needs none to make a group, and gloo does.

So rank 0 stays until the others have made the groups that it has, even those that it is not in.
"""

import time
from contextlib import suppress

import torch.distributed as dist

from shardcheck.compat import c10d

_MOST_SECONDS = 5.0


class GroupCount:
    """Counts the groups that this process has made since its default one."""

    def __init__(self) -> None:
        self._made = 0
        c10d.after_new_groups(self._count)

    def _count(self, store: dist.Store, is_default: bool) -> None:
        self._made = 1 if is_default else self._made + 1
        if served_on(store):
            with suppress(dist.DistError):
                _bare(store).add(f"shardcheck/made/{self._made}", 1)

    def wait_for_the_others(self) -> None:
        if not (self._made and c10d.has_default_group()) or dist.get_rank():
            return
        store = c10d.store_of(dist.group.WORLD)  # type: ignore[arg-type]
        deadline = time.monotonic() + _MOST_SECONDS
        if served_on(store):
            key, size = f"shardcheck/made/{self._made}", dist.get_world_size()
            with suppress(dist.DistError):
                while _bare(store).add(key, 0) % size and time.monotonic() < deadline:
                    time.sleep(0.005)


def _bare(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def served_on(store: dist.Store) -> int:
    return int(getattr(_bare(store), "port", 0))


def name_of(store: dist.Store) -> str:
    """The same for the ranks of one group, and not for those of another that runs meanwhile."""
    return str(served_on(store) or "") or str(getattr(_bare(store), "path", ""))
