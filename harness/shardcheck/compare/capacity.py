"""Whether a comparison fits on this machine, by arithmetic, before any of it is spent."""

from contextlib import suppress
from pathlib import Path

import psutil

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_IN_MEMORY = 4
"""Copies in the reference: the parameters, their gradients, and Adam's two."""


def shortage(elements: int, steps: int, free: int) -> str:
    """What is short, in words. `free` is the room on disk."""
    memory, on_disk = psutil.virtual_memory().total, 1 + 3 * steps
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    needs = {
        "of memory for the reference": (_IN_MEMORY, memory, "a smaller model"),
        f"on disk for {steps} steps": (on_disk, free, "fewer --steps, or another TMPDIR"),
    }
    for what, (copies, room, remedy) in needs.items():
        if (wanted := elements * 4 * copies) > room:
            return (
                f"{elements:,} parameters x 4 bytes x {copies} copies = {wanted / 2**30:,.2f} GiB "
                f"{what}, and there are {room / 2**30:,.2f} GiB. Use {remedy}."
            )
    return ""
