"""Which elements of the unsharded model's parameters each rank holds, however it got them."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import torch
from torch import nn

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.shards import LocalShard, Piece
from shardcheck.parity.exchange import exchange_each
from shardcheck.world import World

Read = Callable[[torch.Tensor], torch.Tensor | None]
"""Gives a tensor that is laid out as the parameter is: itself, its gradient, or optimizer state."""
Shapes = Mapping[str, torch.Size]


class Layout:
    """This rank's pieces, by the name of the unsharded parameter. It may have none, or several."""

    def __init__(self, world: World, shapes: Shapes, pieces: dict[str, list[Piece]]) -> None:
        self._world, self.shapes = world, shapes
        self.pieces = {name: pieces[name] for name in shapes if pieces.get(name)}

    @classmethod
    def declared(cls, world: World, shapes: Shapes, held: Mapping[nn.Parameter, str]) -> "Layout":
        """Returns the layout of the parameters that kept their name and shape."""
        pieces: dict[str, list[Piece]] = {}
        for parameter, name in held.items():
            if shapes.get(name) == parameter.shape:
                pieces.setdefault(name, []).append(Piece(parameter))
        return cls(world, shapes, pieces)

    def owners(self) -> set[torch.Tensor]:
        return {piece.owner for pieces in self.pieces.values() for piece in pieces}

    def own(self, name: str, read: Read) -> list[LocalShard]:
        tensors = ((piece, read(piece.owner)) for piece in self.pieces.get(name, ()))
        return [piece.of(tensor) for piece, tensor in tensors if tensor is not None]

    def gather(
        self, own: Callable[[str], list[LocalShard]]
    ) -> Iterator[tuple[str, list[list[LocalShard]]]]:
        """Yields each parameter's name with every rank's parts of it."""
        return exchange_each(self._world, {n: s.numel() for n, s in self.shapes.items()}, own)

    def assemble(self, own: Callable[[str], list[LocalShard]]) -> dict[str, torch.Tensor]:
        """The whole tensors, of those parameters for which any rank has a part."""
        return {
            name: shards.assemble(parts, self.shapes[name])
            for name, ranks in self.gather(own)
            if (parts := [part for rank in ranks for part in rank])
        }


class Numbering:
    """Gives every element of the model a number from 1, so that it can be followed through `shard`.

    A dtype counts exactly only so far. So a number has several digits, and `shard` runs for each.
    """

    def __init__(self, shapes: Shapes, epsilon: float) -> None:
        self._shapes, self._base = shapes, round(2 / epsilon)
        self._firsts = list(accumulate((shape.numel() for shape in shapes.values()), initial=1))
        self.digits = max(1, math.ceil(math.log(self._firsts[-1] + 1, self._base)))

    def digit(self, place: int) -> Iterator[tuple[str, torch.Tensor]]:
        for (name, shape), first in zip(self._shapes.items(), self._firsts, strict=False):
            numbers = torch.arange(first, first + shape.numel(), device="cpu").view(shape)
            yield name, numbers // self._base**place % self._base

    def read(self, owner: nn.Parameter, digits: list[torch.Tensor]) -> dict[str, Piece] | None:
        """Reads the layout from the indices in a tensor, or returns None if it holds no indices.

        Zeros are taken for padding.
        """
        numbers = torch.zeros(shards.local(owner).shape, dtype=torch.int64, device="cpu")
        for place, digit in enumerate(digits):
            whole = digit.real.long()
            if digit.shape != numbers.shape or not (whole == digit).all() or (whole < 0).any():
                return None
            numbers += whole * self._base**place
        if (numbers >= self._firsts[-1]).any():
            return None
        sources = torch.bucketize(numbers, numbers.new_tensor(self._firsts), right=True) - 1
        names, pieces = list(self._shapes), {}
        for source in (sources.flatten() + 1).bincount()[1:].nonzero().flatten().tolist():
            indices, is_its = numbers - self._firsts[source], sources == source
            positions = None if is_its.all() else is_its.flatten().nonzero().flatten()
            own = indices if positions is None else indices.take(positions)
            pieces[names[source]] = Piece(owner, own, positions)
        return pieces


def lost_elements(name: str, shape: torch.Size, parts: list[LocalShard]) -> Difference | None:
    lost = ~shards.covered(parts, shape)
    if not lost.any():
        return None
    if lost.all():
        return Difference(Kind.LOST_PARAMETER, f"no rank holds {name}")
    text = (
        f"no rank holds {int(lost.sum())} of the {lost.numel()} elements of {name}, the first at "
        f"{lost.nonzero()[0].tolist()} of {tuple(shape)}"
    )
    return Difference(Kind.LOST_ELEMENTS, text)
