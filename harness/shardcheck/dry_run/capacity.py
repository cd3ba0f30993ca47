"""Whether a rank's allocations fit on a card, by playing them through a model of its allocator."""

import math
from dataclasses import dataclass

import numpy

from shardcheck.dry_run.allocator import Block, CachingAllocator, OutOfMemory
from shardcheck.dry_run.allocator_options import MIB, AllocatorOptions
from shardcheck.dry_run.memory import NEVER

CONTEXT = round(0.82 * 2**30)
"""What a training process took on an H100 beyond what torch reserved, with no NCCL."""
COMMUNICATOR = 158 * MIB
"""Half of what a rank with two NCCL groups took beyond that, among ranks that shared an H100."""
_ALLOCATE, _FREE, _REUSE = range(3)
_PRECISION = 1.002


@dataclass
class Replay:
    """How the allocator fared. `failed_row` is the request that did not fit, if any."""

    allocator: CachingAllocator
    failed_row: int | None


class Requests:
    """A rank's requests for memory, in order, which can be played under any limit.

    `rows` are the device's, as `DryDevice.allocations` gives them.
    """

    def __init__(self, rows: numpy.ndarray, options: AllocatorOptions) -> None:
        self._options, self._rows = options, rows[["size", "stream"]].tolist()
        self._is_held = (rows["reusable"] > rows["released"]).tolist()
        events = [
            (time, action, row)
            for action, column in enumerate(("allocated", "released", "reusable"))
            for row, time in enumerate(rows[column].tolist())
            if time != NEVER and (action != _REUSE or self._is_held[row])
        ]
        self._events = sorted(events)

    def play(self, limit: float = math.inf) -> Replay:
        allocator, blocks = CachingAllocator(self._options, limit), dict[int, Block]()
        for _, action, row in self._events:
            size, stream = self._rows[row]
            if not size:
                allocator.empty_cache()
            elif action == _FREE:
                allocator.free(blocks[row], self._is_held[row])
            elif action == _REUSE:
                allocator.reuse(blocks[row])
            else:
                try:
                    blocks[row] = allocator.allocate(size, stream)
                except OutOfMemory:
                    return Replay(allocator, row)
        return Replay(allocator, None)

    def least_limit(self, too_little: int, enough: int) -> int:
        """Nearly the smallest in which they fit. A larger one can fragment otherwise, and fail."""
        while enough > too_little * _PRECISION + MIB:
            middle = (too_little + enough) // 2
            fits = self.play(middle).failed_row is None
            too_little, enough = (too_little, middle) if fits else (middle, enough)
        return enough
