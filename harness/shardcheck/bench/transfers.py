"""One call of a collective, on buffers whose every element is known.

The data are small whole numbers, so that sums are exact in any order. They repeat only with a prime
period, so that a lost, repeated or misplaced chunk shows, and they need little memory of their own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.world import World

_PERIOD, _SHIFT, _GUARD = 262_139, 7_919, 64
_WHOLE_NUMBERS = {torch.bfloat16: 256, torch.float16: 2048, torch.uint8: 255, torch.int8: 127}
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_from = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@cache
def _period(rank: int | None, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns the repeating pattern of one rank's data, or of the sum over all ranks.

    It is there twice, to be read from any start.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    most = max(_WHOLE_NUMBERS.get(dtype, 2**16) // size, 2)
    base = torch.randint(1, most + 1, (_PERIOD,), generator=generator, device="cpu")
    ranks = range(size) if rank is None else [rank]
    return sum((base.roll(_SHIFT * each) for each in ranks), 0 * base).to(dtype).repeat(2)


def _chunks(
    tensor: torch.Tensor, period: torch.Tensor, start: int
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    for at in range(0, len(tensor), _PERIOD):
        chunk = tensor[at : at + _PERIOD]
        yield at, chunk, period[start % _PERIOD :][: len(chunk)]


@dataclass
class Transfer:
    """One collective that is timed, with its buffers.

    `count` is the number of elements that one rank has for, or from, one other.
    """

    world: World
    collective: str
    count: int
    dtype: torch.dtype = torch.float32
    offset: int = 0
    group: Any = None
    _buffers: list[torch.Tensor] = field(default_factory=list)
    _expected: list[tuple[torch.Tensor, int | None, int]] = field(default_factory=list)
    """A part of a buffer, whose data it must hold afterwards, and from where in those."""

    def __post_init__(self) -> None:
        self._call: Callable[..., Any] = getattr(self, f"_{self.collective}")(self.world)

    def start(self, async_op: bool = False) -> Any:
        return self._call(group=self.group, async_op=async_op)

    def check(self) -> None:
        __tracebackhide__ = True
        what = f"{self.collective} of {self.count:,} elements, at offset {self.offset},"
        for part, (tensor, rank, start) in enumerate(self._expected):
            for at, chunk, wanted in _chunks(
                tensor, _period(rank, self.world.size, self.dtype), start
            ):
                if not (got := chunk.cpu()).equal(wanted):
                    first = int((got != wanted).nonzero()[0])
                    values = f"got {got[first].item()}, expected {wanted[first].item()}"
                    raise AssertionError(
                        f"{what} is wrong from {at + first:,} of part {part}: {values}"
                    )
        for buffer in self._buffers:
            if buffer[: self.offset].cpu().any() or buffer[-_GUARD:].cpu().any():
                raise AssertionError(f"{what} wrote outside its tensor")

    def _empty(self, pieces: int = 1) -> torch.Tensor:
        length = self.offset + pieces * self.count + _GUARD
        self._buffers.append(torch.zeros(length, dtype=self.dtype, device=self.world.device))
        return self._buffers[-1][self.offset : -_GUARD]

    def _own(self, pieces: int = 1, stays: bool = True) -> torch.Tensor:
        tensor, world = self._empty(pieces), self.world
        period = _period(world.rank, world.size, self.dtype)[: min(_PERIOD, len(tensor))]
        for _, chunk, values in _chunks(tensor, period.to(world.device), 0):
            chunk.copy_(values)
        return self._receiving(tensor, world.rank) if stays else tensor

    def _receiving(self, tensor: torch.Tensor, rank: int | None, piece: int = 0) -> torch.Tensor:
        self._expected.append((tensor, rank, piece * self.count))
        return tensor

    def _from_each(self, piece: int = 0) -> torch.Tensor:
        whole = self._empty(self.world.size)
        for rank, part in enumerate(whole.split(self.count)):
            self._receiving(part, rank, piece)
        return whole

    def _all_reduce(self, world: World) -> Any:
        return partial(dist.all_reduce, self._receiving(self._own(stays=False), None))

    def _reduce(self, world: World) -> Any:
        tensor = self._own(stays=False)
        return partial(dist.reduce, tensor if world.rank else self._receiving(tensor, None), 0)

    def _broadcast(self, world: World) -> Any:
        last = world.size - 1
        return partial(dist.broadcast, self._receiving(self._own(stays=False), last), last)

    def _all_gather(self, world: World) -> Any:
        return partial(_gather_into, self._from_each(), self._own())

    def _reduce_scatter(self, world: World) -> Any:
        output = self._receiving(self._empty(), None, world.rank)
        return partial(_scatter_from, output, self._own(world.size))

    def _all_to_all(self, world: World) -> Any:
        return partial(dist.all_to_all_single, self._from_each(world.rank), self._own(world.size))

    def _gather(self, world: World) -> Any:
        parts = None if world.rank else list(self._from_each().split(self.count))
        return partial(dist.gather, self._own(), parts, 0)

    def _scatter(self, world: World) -> Any:
        parts = None if world.rank else list(self._own(world.size).split(self.count))
        return partial(dist.scatter, self._receiving(self._empty(), 0, world.rank), parts, 0)

    def _send_recv(self, world: World) -> Any:
        """Sends a buffer around the ring of ranks, and waits for both transfers."""
        before, after = ((world.rank + step) % world.size for step in (-1, 1))
        sent, received = self._own(), self._receiving(self._empty(), before)

        def exchange(group: Any, async_op: bool) -> None:
            send = dist.P2POp(dist.isend, sent, after, group)
            receive = dist.P2POp(dist.irecv, received, before, group)
            for work in dist.batch_isend_irecv([send, receive]):
                work.wait()

        return exchange
