"""What CUDA's caching allocator would reserve for a sequence of requests.

The sizes and rules are those of c10/cuda/CUDACachingAllocator.cpp. Each stream has its own pools.
"""

import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Mapping

_MIB = 2**20
_GRAIN, _SMALL, _SMALL_SEGMENT, _MEDIUM, _MEDIUM_SEGMENT = 512, _MIB, 2 * _MIB, 10 * _MIB, 20 * _MIB
_SETTINGS = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


class _BlockPool:
    """Free blocks, each a size and an address. Segments lie apart, so that theirs never merge."""

    def __init__(self) -> None:
        self.reserved = self._next_address = 0
        self._free: list[tuple[int, int]] = []
        self._starting_at: dict[int, int] = {}
        self._ending_at: dict[int, int] = {}

    def allocate(self, size: int) -> tuple[int, int]:
        if (place := bisect_left(self._free, (size, 0))) < len(self._free):
            self._remove(*(block := self._free[place]))
        else:
            block = _segment_for(size), self._next_address
            self.reserved += block[0]
            self._next_address += block[0] + 1
        length, address = block
        if length - size < self._least_remainder(size):
            return block
        self.release(length - size, address + size)
        return size, address

    def release(self, size: int, address: int) -> None:
        if after := self._starting_at.get(address + size):
            self._remove(after, address + size)
            size += after
        if before := self._ending_at.get(address):
            self._remove(before, address - before)
            size, address = size + before, address - before
        insort(self._free, (size, address))
        self._starting_at[address] = self._ending_at[address + size] = size

    def _least_remainder(self, size: int) -> int:
        return _GRAIN if size <= _SMALL else _SMALL + 1

    def _remove(self, size: int, address: int) -> None:
        del self._free[bisect_left(self._free, (size, address))]
        del self._starting_at[address], self._ending_at[address + size]


class _ExpandablePool(_BlockPool):
    """One segment with no end, whose pages are reserved as far as blocks have reached."""

    def __init__(self) -> None:
        super().__init__()
        self.release(2**63, 0)

    def allocate(self, size: int) -> tuple[int, int]:
        block = super().allocate(size)
        page = _SMALL_SEGMENT if size <= _SMALL else _MEDIUM_SEGMENT
        self.reserved = max(self.reserved, _round_up(sum(block), page))
        return block

    def _least_remainder(self, size: int) -> int:
        return _GRAIN


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def _segment_for(size: int) -> int:
    if size <= _SMALL:
        return _SMALL_SEGMENT
    return _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _SMALL_SEGMENT)


def has_expandable_segments(environment: Mapping[str, str]) -> bool:
    settings = next((environment[name] for name in _SETTINGS if name in environment), "")
    return bool(re.search(r"expandable_segments\s*:\s*True", settings))


def reserved(allocations: Iterable[tuple[int, int, int, int]], expandable: bool = False) -> int:
    """Each is a size, a stream, and the times at which it is allocated and released."""
    events = sorted(
        (time, number, _round_up(size, _GRAIN), stream)
        for number, (size, stream, *times) in enumerate(allocations)
        for time in times
    )
    pools = defaultdict[tuple[int, bool], _BlockPool](_ExpandablePool if expandable else _BlockPool)
    blocks: dict[int, tuple[int, int]] = {}
    for _, number, size, stream in events:
        pool = pools[stream, size <= _SMALL]
        if number in blocks:
            pool.release(*blocks.pop(number))
        else:
            blocks[number] = pool.allocate(size)
    return sum(pool.reserved for pool in pools.values())
