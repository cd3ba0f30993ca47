"""How many ranks this machine can hold."""

import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_BYTES_PER_RANK = 100 * 2**20  # An idle rank's own pages, with room for a small test.
_DESCRIPTORS_PER_RANK = 6  # In the fork server.


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def why_too_large(size: int) -> str:
    """Why a world of this size cannot start here; empty if it can."""
    memory = available_memory()
    bounds = {f"{memory / 2**30:.1f} GiB of memory, at 100 MiB a rank": memory // _BYTES_PER_RANK}
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files != resource.RLIM_INFINITY:
        bounds[f"{files} open files (ulimit -n)"] = (files - 32) // _DESCRIPTORS_PER_RANK
    tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if tasks != resource.RLIM_INFINITY and os.geteuid() != 0:
        bounds[f"{tasks} processes and threads (ulimit -u)"] = tasks // 8
    cause, limit = min(bounds.items(), key=lambda bound: bound[1])
    if size <= limit:
        return ""
    return f"a world of {size} ranks cannot fit: this machine's limit is {limit}, set by {cause}"
