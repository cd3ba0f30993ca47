"""Dropout on a part of an activation gets that part of the reference's mask."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch

from shardcheck.oracle.locating import Place, joined, locate, ordinary, runs_of
from shardcheck.oracle.record import Mask
from shardcheck.oracle.tensors import checksum, largest
from shardcheck.oracle.tolerance import rounding

Dropout = Callable[[torch.Tensor], torch.Tensor]
_EXACT = 1e-6
"""As a share of the input. Attention starts out nearly even, so a looser fit may be another's."""


def new_mask(input: torch.Tensor, dropout: Dropout, seed: int, by_row: bool) -> torch.Tensor:
    """With `by_row`, equal rows get one mask, since their values cannot tell which is whose."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        kept = dropout(torch.ones(input.shape, dtype=torch.float32, device="cpu")) != 0
    if not (by_row and input.ndim > 1 and input.numel()):
        return kept
    rows = ordinary(input).flatten(0, -2)
    digests = (rows * torch.arange(1, rows.size(1) + 1, device="cpu").double().sin()).sum(1)
    return kept.flatten(0, -2)[digests.unique(return_inverse=True)[1]].view(input.shape)


class Replay:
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
        for numbers in self._groups(module):
            inputs = [self._masks[number].input for number in numbers]
            for run in runs_of(inputs):
                whole = ordinary(joined(inputs, run))
                places = locate(part, whole, exact, reorders=True)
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
        """Of blocks that are alike, take this rank's own, or the next microbatch's."""
        for at, count in self._shares:
            if len(equals) == count:
                return equals[at]
        return min(equals, key=lambda place: self._uses[_name(run, place)])


def _name(run: list[int], place: Place) -> str:
    return f"{sorted(run)} {checksum(place.indices)}"
