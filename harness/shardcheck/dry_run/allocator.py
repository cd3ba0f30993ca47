"""A model of CUDA's caching allocator, which says whether a sequence of requests fits in a limit.

The sizes and rules are those of c10/cuda/CUDACachingAllocator.cpp. Each stream has a pool for small
requests and one for large ones. A pool cuts blocks out of segments, and keeps them when freed.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from shardcheck.dry_run.allocator_options import GRAIN, MIB, AllocatorOptions, round_up

_SMALL, _SMALL_SEGMENT, _MEDIUM = MIB, 2 * MIB, 10 * MIB
_ADDRESS_SPACE = math.factorial(12) * MIB
"""The addresses set aside for one segment, which are a multiple of any page size.

Later segments lie lower, as those of cudaMalloc mostly do.
"""


class OutOfMemory(Exception):
    """A request does not fit, even after the cache has been released."""


@dataclass(eq=False)
class Block:
    """A stretch of a segment. In an expandable one, it may have no memory mapped behind it."""

    pool: "_Pool"
    address: int
    size: int
    is_free: bool = True
    is_mapped: bool = True
    before: "Block | None" = None
    after: "Block | None" = None
    cached_at: int = 0

    @property
    def is_whole_segment(self) -> bool:
        return not (self.before or self.after)

    def split(self, size: int) -> "Block":
        """Keeps `size` bytes, and returns the rest."""
        rest = Block(self.pool, self.address + size, self.size - size, True, self.is_mapped)
        rest.before, rest.after, self.size = self, self.after, size
        if self.after:
            self.after.before = rest
        self.after = rest
        return rest

    def absorb_next(self) -> None:
        assert self.after
        self.size, self.after = self.size + self.after.size, self.after.after
        if self.after:
            self.after.before = self


@dataclass(eq=False)
class _Pool:
    """The cached blocks of one stream and one class of sizes, ordered by size and address."""

    page: int
    is_small: bool
    cached: list[tuple[int, int, Block]] = field(default_factory=list)
    unmapped: list[Block] = field(default_factory=list)
    searches: int = 0

    def put(self, block: Block) -> None:
        """Returns a block to the pool, merged with any neighbour that is as free and as mapped."""
        if (after := block.after) and after.is_free and after.is_mapped == block.is_mapped:
            self.take(after)
            block.absorb_next()
        if (before := block.before) and before.is_free and before.is_mapped == block.is_mapped:
            self.take(block := before)
            block.absorb_next()
        block.is_free, block.cached_at = True, self.searches
        if block.is_mapped:
            insort(self.cached, (block.size, block.address, block))
        else:
            self.unmapped.append(block)

    def take(self, block: Block) -> Block:
        if block.is_mapped:
            del self.cached[bisect_left(self.cached, (block.size, block.address))]
        else:
            self.unmapped.remove(block)
        block.is_free = False
        return block


class CachingAllocator:
    """Serves requests as CUDA's caching allocator would, within a limit.

    `segments` has the size of each cudaMalloc, and `addresses` gives theirs.
    """

    def __init__(
        self,
        options: AllocatorOptions,
        limit: float = math.inf,
        addresses: Iterator[int] | None = None,
    ) -> None:
        self._options, self._limit = options, limit
        self._addresses = addresses or count(0, -2 * _ADDRESS_SPACE)
        self._pools: dict[tuple[int, bool], _Pool] = {}
        self._held: list[Block] = []
        self.allocated = self.reserved = self.most_reserved = self.retries = 0
        self.segments: list[int] = []

    def allocate(self, requested: int, stream: int) -> Block:
        size = self._options.rounded(requested)
        if (key := (stream, size <= _SMALL)) not in self._pools:
            page = _SMALL_SEGMENT if size <= _SMALL else self._options.large_segment
            self._pools[key] = _Pool(page, size <= _SMALL)
        pool = self._pools[key]
        block = self._cached(pool, size) or self._reserved(pool, size)
        spare = block.size - size
        if pool.is_small or self._options.expandable_segments:
            splits = spare >= GRAIN
        else:
            splits = size < self._options.max_split_size and spare > _SMALL
        if splits:
            pool.put(block.split(size))
        self.allocated += block.size
        return block

    def free(self, block: Block, is_in_use_elsewhere: bool = False) -> None:
        """Returns a block to its pool.

        After `record_stream`, the block is held until `reuse` says that the other has run.
        """
        self.allocated -= block.size
        self._held.append(block) if is_in_use_elsewhere else block.pool.put(block)

    def reuse(self, block: Block) -> None:
        if block in self._held:
            self._held.remove(block)
            block.pool.put(block)

    def empty_cache(self) -> None:
        """Waits for all streams, and then releases the cached memory."""
        for block in self._held.copy():
            self.reuse(block)
        for pool in self._pools.values():
            for *_, block in pool.cached.copy():
                if self._options.expandable_segments:
                    self._unmap(block)
                elif block.is_whole_segment:
                    self._release(block)

    def _cached(self, pool: _Pool, size: int) -> Block | None:
        """The smallest that is large enough. One that can expand counts as that much larger."""

        def reach(block: Block) -> int:
            return block.size + (
                block.after.size if block.after and not block.after.is_mapped else 0
            )

        pool.searches += 1
        at, cached, options = bisect_left(pool.cached, (size,)), pool.cached, self._options
        if at == len(cached):
            return None
        while at + 1 < len(cached) and reach(cached[at + 1][2]) < reach(cached[at][2]):
            at += 1
        most = options.max_split_size
        most = most if size < most else size + options.max_non_split_rounding
        return pool.take(cached[at][2]) if cached[at][0] < most else None

    def _reserved(self, pool: _Pool, size: int) -> Block:
        """Reserves a new block. Without room, it releases oversized blocks, and then the cache."""
        segment = pool.page if size < _MEDIUM else round_up(size, _SMALL_SEGMENT)
        self._collect_garbage()
        if self.reserved + segment > self._limit:
            self._release_oversized(pool, size)
        if self.reserved + segment > self._limit:
            self.retries += 1
            self.empty_cache()
        if self.reserved + segment > self._limit:
            raise OutOfMemory
        if self._options.expandable_segments:
            block = self._expanded(pool, size)
        else:
            block = Block(pool, next(self._addresses), segment, is_free=False)
            self.segments.append(segment)
            self.reserved += segment
        self.most_reserved = max(self.most_reserved, self.reserved)
        return block

    def _release(self, block: Block) -> None:
        self.reserved -= block.pool.take(block).size

    def _release_oversized(self, pool: _Pool, size: int) -> None:
        """One block that is large enough, or else the largest ones until they add up to it."""
        least = self._options.max_split_size
        size = int(max(size, least)) if least < math.inf else 0
        blocks = [b for *_, b in pool.cached if b.size >= least and b.is_whole_segment]
        for block in [block for block in blocks if block.size >= size][:1] or blocks[::-1]:
            if size > 0:
                size -= block.size
                self._release(block)

    def _collect_garbage(self) -> None:
        """Past a share of the limit, segments that have been idle longer than most are released."""

        def age(block: Block) -> int:
            return block.pool.searches - block.cached_at

        while (
            self.reserved > (self._options.garbage_collection_threshold or math.inf) * self._limit
        ):
            large = (pool for pool in self._pools.values() if not pool.is_small)
            idle = [b for pool in large for *_, b in pool.cached if b.is_whole_segment]
            if not idle:
                return
            total = sum(map(age, idle))
            for block in (block for block in idle if age(block) * len(idle) >= total):
                self._release(block)

    def _expanded(self, pool: _Pool, size: int) -> Block:
        """Maps pages at the lowest address where they and free neighbours make enough room."""

        def run_from(block: Block | None) -> Iterator[Block]:
            while block and block.is_free:
                yield block
                block = block.after

        if not pool.unmapped:
            pool.put(Block(pool, next(self._addresses), _ADDRESS_SPACE, is_mapped=False))
        gaps = sorted(pool.unmapped, key=lambda gap: gap.address)
        starts = (gap.before if gap.before and gap.before.is_free else gap for gap in gaps)
        block = next(start for start in starts if sum(b.size for b in run_from(start)) >= size)
        while not block.is_mapped or block.size < size:
            gap = pool.take(block.after if block.is_mapped and block.after else block)
            wanted = round_up(size - block.size * block.is_mapped, pool.page)
            if wanted < gap.size:
                pool.put(gap.split(wanted))
            self.reserved += gap.size
            gap.is_mapped = True
            pool.put(gap)
        return pool.take(block)

    def _unmap(self, block: Block) -> None:
        """Unmaps the whole pages within a cached block."""
        pool = block.pool
        head = -block.address % pool.page
        if (pages := (block.size - head) // pool.page * pool.page) <= 0:
            return
        pool.take(block)
        parts = [block, block.split(head)] if head else [block]
        if pages < (middle := parts[-1]).size:
            parts.append(middle.split(pages))
        for part in parts:
            part.is_free = False
        middle.is_mapped = False
        self.reserved -= pages
        for part in parts:
            pool.put(part)
