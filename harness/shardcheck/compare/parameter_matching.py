"""Which of the reference's parameters each of a rank's is, or is a slice of.

Names say it where they can. A pipeline's stage may renumber its layers, and a script may cut its
weights up by hand, so initial values have the last word.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.locating import locate
from shardcheck.oracle.record import Parts, Record, Reference
from shardcheck.oracle.tensors import largest
from shardcheck.oracle.tolerance import rounding


class Match(NamedTuple):
    """The reference's parameter that a rank's is, or is a slice of."""

    name: str
    shape: torch.Size
    indices: torch.Tensor | None = None
    """For a slice that was cut by hand: the flat index in the whole of each of its elements."""
    is_guessed: bool = False
    """Whether the slice is only the usual one, as its values are not among the reference's."""


class _RankParameter(NamedTuple):
    """A rank's parameter, with its initial values and its place in the model."""

    name: str
    shape: torch.Size
    part: shards.LocalShard


def matched(
    theirs: Record, ours: Record, known: dict[str, Match], rank: int, by_value: bool
) -> dict[str, Match]:
    """Matches a rank's parameters that are not `known` yet with the reference's."""
    alike = {
        n: Match(n, shape) for n, shape in ours.shapes.items() if theirs.shapes.get(n) == shape
    }
    if not by_value or len(alike) == len(ours.shapes):
        return {name: match for name, match in alike.items() if name not in known}
    new = [
        _RankParameter(n, theirs.shapes[n], parts[0])
        for n, parts in theirs.start.items()
        if n not in known
    ]
    return _Matching(new, Reference([ours]), rank).matches


def renamed(record: Record, matches: dict[str, Match] | None) -> Record:
    """A rank's record in the reference's terms."""
    if not matches or all(n == m.name and m.indices is None for n, m in matches.items()):
        return record
    name_of = _module_names(matches)

    def parts(own: Parts) -> Parts:
        pairs = ((matches[name], each) for name, each in own.items() if name in matches)
        cut = {m.name: {} if m.indices is None else {"bounds": m.indices} for m in matches.values()}
        return {match.name: [part | cut[match.name] for part in each] for match, each in pairs}

    def by_module(own: dict[str, Any]) -> dict[str, Any]:
        return {name_of(name): value for name, value in own.items()}

    return replace(
        record,
        shapes={match.name: match.shape for match in matches.values()},
        start=parts(record.start),
        gradients=parts(record.gradients),
        updated=parts(record.updated),
        settings={matches[n].name: each for n, each in record.settings.items() if n in matches},
        calls=list(map(name_of, record.calls)),
        modes=by_module(record.modes),
        rates=by_module(record.rates),
        buffers=by_module(record.buffers),
        start_buffers=by_module(record.start_buffers),
        masks=[mask._replace(module=name_of(mask.module)) for mask in record.masks],
        activations={
            at._replace(module=name_of(at.module)): x for at, x in record.activations.items()
        },
    )


class _Matching:
    """Matches parameters by initial value, or else by their neighbours."""

    def __init__(self, params: list[_RankParameter], reference: Reference, rank: int) -> None:
        self._reference, self._rank, self._names = reference, rank, list(reference.shapes)
        self.matches: dict[str, Match] = {}
        self._has_same_names = {each.name for each in params} == set(self._names)
        for each in params:
            self._match_by_value(each)
        self._is_renamed = any(name != match.name for name, match in self.matches.items())
        # Forwards from the neighbours that are known, and then backwards.
        for order, direction in ((params, 1), (params[::-1], -1)):
            for neighbour, each in zip([None, *order], order, strict=False):
                if each.name not in self.matches:
                    self._match_by_place(each, neighbour, direction)
        for each in params if self._has_same_names else ():
            if each.name not in self.matches:
                self._guess_slice(each)

    def _match_by_value(self, param: _RankParameter) -> None:
        """Zeros and ones are alike everywhere, so they show nothing."""
        values, leaf = param.part["values"], _leaf(param.name)
        if values.numel() > 1 and not (values == values.flatten()[0]).all():
            alike = sorted(self._names, key=lambda name: (name != param.name, _leaf(name) != leaf))
            alike = alike[:1] if self._has_same_names else alike
            if match := next((match for name in alike for match in self._fits(param, name)), None):
                self.matches[param.name] = match

    def _fits(self, param: _RankParameter, name: str) -> Iterator[Match]:
        shape, values = self._reference.shapes[name], param.part["values"]
        may_be_sliced = _is_plain(param) and _leaf(name) == _leaf(param.name)
        if shape != param.shape and not (may_be_sliced and _is_cut_once(param.shape, shape)):
            return
        whole = self._reference.whole("start", name)
        assert whole is not None
        allowed = max(rounding(whole.dtype), rounding(values.dtype)) * largest(values)
        if shape == param.shape:
            if (
                largest(shards.take(whole, param.part["bounds"]).to(values.dtype) - values)
                <= allowed
            ):
                yield Match(name, shape)
        elif torch.isin(values.flatten()[0], whole.to(values.dtype)):
            places = locate(values.double(), whole.double(), allowed, reorders=False)
            yield from (Match(name, shape, p.indices) for p in places if p.error <= allowed)

    def _match_by_place(
        self, param: _RankParameter, neighbour: _RankParameter | None, direction: int
    ) -> None:
        known = self.matches.get(neighbour.name) if neighbour else None
        name = param.name
        if self._is_renamed:
            place = self._names.index(known.name) + direction if known else -1
            name = self._names[place] if 0 <= place < len(self._names) else ""
        if _leaf(name) != _leaf(param.name) or (shape := self._reference.shapes.get(name)) is None:
            return
        if shape == param.shape:
            self.matches[param.name] = Match(name, shape)
        elif _is_plain(param) and len(shape) == len(param.shape) == 1 and param.shape < shape:
            whole, values = self._reference.whole("start", name), param.part["values"]
            indices = self._slice_of_bias(len(values), name, known)
            if whole is not None and whole[indices].to(values.dtype).equal(values):
                self.matches[param.name] = Match(name, shape, indices)

    def _guess_slice(self, param: _RankParameter) -> None:
        """Tensor parallelism usually gives neighbouring ranks equal blocks, in their order."""
        shape = self._reference.shapes[param.name]
        if not (_is_plain(param) and _is_cut_once(param.shape, shape)):
            return
        [dim] = (dim for dim, size in enumerate(shape) if size != param.shape[dim])
        blocks, rest = divmod(shape[dim], param.shape[dim])
        if not rest:
            numbers = torch.arange(shape.numel(), device="cpu").view(shape)
            indices = numbers.chunk(blocks, dim)[self._rank % blocks].contiguous()
            self.matches[param.name] = Match(param.name, shape, indices, is_guessed=True)

    def _slice_of_bias(self, length: int, name: str, weight: Match | None) -> torch.Tensor:
        """Returns the indices of a rank's slice of a bias, which is cut as its weight is.

        A norm's weight is taken to be cut in the order of ranks.
        """
        [size] = self._reference.shapes[name]
        indices = weight.indices if weight and module_of(weight.name) == module_of(name) else None
        if weight and indices is not None:
            shape = self._reference.shapes[weight.name]
            for dim, along in enumerate(torch.unravel_index(indices, shape)):
                if (shape[dim], indices.size(dim)) == (size, length):
                    return along.movedim(dim, 0).reshape(length, -1)[:, 0]
        return torch.arange(length, device="cpu") + self._rank % (size // length) * length


def _module_names(matches: dict[str, Match]) -> Callable[[str], str]:
    """Maps a rank's names of modules to the reference's.

    A module with no parameter goes by one around it.
    """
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


def _is_plain(param: _RankParameter) -> bool:
    return bool(param.shape.numel()) and param.part["values"].shape == param.shape


def _is_cut_once(part: torch.Size, whole: torch.Size) -> bool:
    gaps = [size - own for own, size in zip(part, whole, strict=False) if own != size]
    return len(part) == len(whole) and len(gaps) == 1 and gaps[0] > 0
