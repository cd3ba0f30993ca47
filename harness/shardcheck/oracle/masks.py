"""Gives dropout the masks of the run that went first, where one has parts of the other's inputs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch

from shardcheck.oracle.locating import Place, joined, locate, ordinary, runs_of
from shardcheck.oracle.record import Mask
from shardcheck.oracle.tensors import checksum, largest
from shardcheck.oracle.tolerance import coarsest, rounding
from shardcheck.world.journal import caller

Dropout = Callable[[torch.Tensor], torch.Tensor]
_EXACT = 1e-6
"""A fit counts as exact within this share of the input.

Attention starts out nearly even, so a looser fit might belong to another sample.
"""


def new_mask(input: torch.Tensor, dropout: Dropout, seed: int) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return dropout(torch.ones(input.shape, dtype=torch.float32, device="cpu")) != 0


class MaskReplay:
    """Knows a call by its input, since a rank may make fewer calls than the reference, or more."""

    def __init__(self, masks: list[Mask], shares: Sequence[tuple[int, int]] = ()) -> None:
        """`shares` is this rank's place among its peers, and their number, in each dimension."""
        self._masks, self._shares, self._uses = masks, shares, Counter[str]()
        self._calls, self._of_module = Counter[str](), dict[str, list[int]]()
        for number, mask in enumerate(masks):
            self._of_module.setdefault(mask.module, []).append(number)
        self._has_missed = False

    def find(self, module: str, input: torch.Tensor, dtype: str) -> tuple[torch.Tensor, str] | None:
        """The mask, and a name for that part of it."""
        part, best = ordinary(input), None
        exact, close = _EXACT * largest(part), 10 * rounding(dtype) * largest(part)
        for numbers, by_rows in product(self._groups(module), (False, True)):
            inputs = [self._masks[number].input for number in numbers]
            for run in runs_of(inputs):
                whole = ordinary(joined(inputs, run))
                places = locate(part, whole, exact, True, by_rows)
                if places and (not best or places[0].error < best[1][0].error):
                    best = [numbers[at] for at in run], places, whole.shape
                    if places[0].error <= exact:
                        break
            if best and best[1][0].error <= close:
                break
        else:
            self._has_missed = True
            # A wrong value is a fault for the rest to find. In another layout, it may be none.
            if not best or best[2][1:] != part.shape[1:]:
                return None
        run, places, _ = best
        place = self._choose(run, places)
        self._uses[name := _name(run, place)] += 1
        return joined([mask.kept for mask in self._masks], run).take(place.indices), name

    def _groups(self, module: str) -> Iterator[list[int]]:
        """The same module's calls, from the next. Then the others, as stages may rename theirs."""
        if own := self._of_module.get(module):
            turn = self._calls[module] % len(own)
            self._calls[module] += 1
            yield own[turn:] + own[:turn]
        if not (own and self._has_missed):
            yield from (calls for name, calls in self._of_module.items() if name != module)

    def _choose(self, run: list[int], equals: list[Place]) -> Place:
        """Chooses among equal blocks: this rank's own, or the next microbatch's."""
        for at, count in self._shares:
            if len(equals) == count:
                return equals[at]
        return min(equals, key=lambda place: self._uses[_name(run, place)])


class MaskAssembly:
    """The other way round: the mask of a whole input is put together from the ranks' own."""

    def __init__(self, ranks: dict[int, list[Mask]], is_padded: Callable[[], bool]) -> None:
        """Takes each rank's masks. If the joined batch `is_padded`, they do not cover all of it."""
        self._is_padded = is_padded
        self._left = {rank: list(masks) for rank, masks in ranks.items()}
        self._within, self._calls = MaskReplay([m for masks in ranks.values() for m in masks]), 0
        self.parts: dict[int, dict[str, list[str]]] = {rank: {} for rank in ranks}
        """For each rank and each part of an input: the line, and a digest of its mask."""

    def rename(self, ranks: dict[int, list[Mask]]) -> None:
        """The same masks, once it is known what the ranks' modules are called here."""
        for rank, left in self._left.items():
            self._left[rank] = [m for m in ranks[rank] if any(m.kept is each.kept for each in left)]

    def find(self, module: str, input: torch.Tensor, dtype: str) -> tuple[torch.Tensor, str] | None:
        whole, self._calls = ordinary(input), self._calls + 1
        self._kept, self._covered = torch.zeros((2, *input.shape), dtype=torch.bool, device="cpu")
        # A script may choose half precision on a device alone.
        theirs = (m.input.dtype for rank in self._left for m in self._next(rank, module))
        close = 10 * rounding(coarsest(dtype, *theirs)) * largest(whole)
        missed = [rank for rank in self._left if not self._take(rank, module, whole, close, False)]
        if len(missed) == len(self._left) and any(
            m.input.numel() > input.numel() for rank in missed for m in self._next(rank, module)
        ):
            return self._within.find(module, input, dtype)
        # In the end any place will do, since a wrong value is a fault for the rest to find.
        for (allowed, by_rows), rank in product(((close, True), (math.inf, False)), [*missed]):
            is_needed = rank in missed and not self._covered.all()
            if is_needed and self._take(rank, module, whole, allowed, by_rows):
                missed.remove(rank)
        is_whole = self._covered.all() or (self._is_padded() and not missed)
        return (self._kept, "") if is_whole else None

    def _next(self, rank: int, module: str) -> list[Mask]:
        """Returns a rank's next mask for this module, in a list that may be empty.

        It may be filed under a compiled module around this one, or under a pipeline stage.
        """
        left = self._left[rank]
        own = [m for m in left if m.module == module]
        around = [m for m in left if not m.module or module.startswith(f"{m.module}.")]
        return (own or around or [m for m in left if "this stage" in m.module])[:1]

    def _take(
        self, rank: int, module: str, whole: torch.Tensor, allowed: float, by_rows: bool
    ) -> bool:
        """Places a rank's next mask in the whole, and then those of its further microbatches."""
        has_taken = False
        while masks := self._next(rank, module):
            part = ordinary(masks[0].input)
            is_alike = allowed < math.inf or part.shape[1:] == whole.shape[1:]
            places = locate(part, whole, _EXACT * largest(part), True, by_rows) if is_alike else []
            place = min(
                places, key=lambda p: int(self._covered.take(p.indices).sum()), default=None
            )
            if not place or not place.error <= allowed:
                break
            is_new = not self._covered.take(place.indices).all()
            if has_taken and not is_new:
                break
            has_taken, self._left[rank] = True, [m for m in self._left[rank] if m is not masks[0]]
            if allowed < math.inf:
                self.parts[rank][_name([self._calls], place)] = [caller(), checksum(masks[0].kept)]
            if is_new:
                self._kept.put_(place.indices, masks[0].kept)
                self._covered.put_(place.indices, torch.ones_like(masks[0].kept))
        return has_taken


def _name(run: list[int], place: Place) -> str:
    return f"{sorted(run)} {checksum(place.indices)}"
