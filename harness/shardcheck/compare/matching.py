"""Which of the reference's parameters each of a rank's is, or is a slice of.

Names say it where they can. A pipeline's stage may renumber its layers, and a script may cut its
weights up by hand, so initial values have the last word.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.locating import locate
from shardcheck.oracle.record import Reference
from shardcheck.oracle.shards import Piece
from shardcheck.oracle.tensors import largest
from shardcheck.oracle.tolerance import rounding
from shardcheck.scripts.models import Held


class Match(NamedTuple):
    """A parameter of the reference's, and this rank's elements of it."""

    name: str
    piece: Piece


class Matching:
    """Those of one model."""

    def __init__(self, held: list[Held], reference: Reference, rank: int) -> None:
        self._reference, self._rank, self._names = reference, rank, list(reference.shapes)
        self.matches: dict[str, Match] = {}
        undecided = [each for each in held if not self._match_by_value(each)]
        self.is_renamed = any(name != match.name for name, match in self.matches.items())
        # Forwards from the neighbours that are known, and then backwards.
        for order, direction in ((held, 1), (held[::-1], -1)):
            for neighbour, each in zip([None, *order], order, strict=False):
                if each in undecided and each.name not in self.matches:
                    self._match_by_place(each, neighbour, direction)

    def _match_by_value(self, held: Held) -> bool:
        """Zeros and ones are alike everywhere, so they show nothing."""
        values = held.piece().of(held.tensor)["values"]
        if values.numel() < 2 or (values == values.flatten()[0]).all():
            return False
        leaf = _leaf(held.name)
        alike = sorted(self._names, key=lambda name: (name != held.name, _leaf(name) != leaf))
        matches = (Match(n, piece) for n in alike for piece in self._fits(held, n, values))
        if match := next(matches, None):
            self.matches[held.name] = match
        return bool(match)

    def _fits(self, held: Held, name: str, values: torch.Tensor) -> Iterator[Piece]:
        shape = self._reference.shapes[name]
        may_be_sliced = _is_plain(held) and _leaf(name) == _leaf(held.name)
        if shape != held.shape and not (may_be_sliced and _is_cut_once(held.shape, shape)):
            return
        whole = self._reference.whole("start", name)
        assert whole is not None
        allowed = max(rounding(whole.dtype), rounding(values.dtype)) * largest(values)
        if shape == held.shape:
            part = held.piece().of(held.tensor)
            if (
                shards.take(whole, part["bounds"]).to(values.dtype) - values
            ).abs().max() <= allowed:
                yield held.piece()
        elif torch.isin(values.flatten()[0], whole.to(values.dtype)):
            for place in locate(values.double(), whole.double(), allowed, reorders=False):
                if place.error <= allowed:
                    yield Piece(held.tensor, place.indices)

    def _match_by_place(self, held: Held, neighbour: Held | None, direction: int) -> None:
        known = self.matches.get(neighbour.name) if neighbour else None
        name = held.name
        if self.is_renamed:
            place = self._names.index(known.name) + direction if known else -1
            name = self._names[place] if 0 <= place < len(self._names) else ""
        if _leaf(name) != _leaf(held.name) or (shape := self._reference.shapes.get(name)) is None:
            return
        if shape == held.shape:
            self.matches[held.name] = Match(name, held.piece())
        elif _is_plain(held) and len(shape) == held.tensor.ndim == 1 and held.shape < shape:
            whole, values = self._reference.whole("start", name), held.piece().of(held.tensor)
            indices = self._slice_of_bias(len(held.tensor), name, known)
            if whole is not None and whole[indices].to(held.tensor.dtype).equal(values["values"]):
                self.matches[held.name] = Match(name, Piece(held.tensor, indices))

    def _slice_of_bias(self, length: int, name: str, weight: Match | None) -> torch.Tensor:
        """It is cut as its weight is. A norm's weight is taken to be cut in the order of ranks."""
        [size] = self._reference.shapes[name]
        indices = (
            weight.piece.indices if weight and module_of(weight.name) == module_of(name) else None
        )
        if weight and indices is not None:
            shape = self._reference.shapes[weight.name]
            for dim, along in enumerate(torch.unravel_index(indices, shape)):
                if (shape[dim], indices.size(dim)) == (size, length):
                    return along.movedim(dim, 0).reshape(length, -1)[:, 0]
        return torch.arange(length, device="cpu") + self._rank % (size // length) * length


def module_names(matches: dict[str, Match]) -> Callable[[str], str]:
    """From this rank's to the reference's. A module with no parameter goes by one around it."""
    if all(name == match.name for name, match in matches.items()):
        return str
    known: dict[str, str] = {}
    for name, match in matches.items():
        ours, theirs = name, match.name
        while _leaf(ours) == _leaf(theirs) and (ours := module_of(ours)):
            known.setdefault(ours, theirs := module_of(theirs))

    def name_of(module: str) -> str:
        if module in known:
            return known[module]
        return f"{name_of(module_of(module))}.{_leaf(module)}" if module else "this stage"

    return name_of


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2].rpartition(":")[2]


def _is_plain(held: Held) -> bool:
    return not held.span and not hasattr(held.tensor, "placements") and held.tensor.numel() > 0


def _is_cut_once(part: torch.Size, whole: torch.Size) -> bool:
    gaps = [size - own for own, size in zip(part, whole, strict=False) if own != size]
    return len(part) == len(whole) and len(gaps) == 1 and gaps[0] > 0
