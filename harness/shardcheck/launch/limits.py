"""The memory and the cores that this process may use, and how many ranks they can hold."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

_BYTES_PER_RANK = 100 * 2**20  # An idle rank's own pages, with room for a small test.
_DESCRIPTORS_PER_RANK = 6  # In the fork server.


def available_memory() -> int:
    import psutil  # The plugin loads this module in projects that do not use it.

    limits = [psutil.virtual_memory().available]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def usable_cores() -> int:
    """Returns the number of cores that this process may use.

    In a container, `os.cpu_count` gives the host's cores, of which it may get only a few.
    """
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for paths in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", path).read_text() for path in paths).split()
            quota, period = map(int, words)
            limits += [max(quota // period, 1)] * (quota > 0)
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
