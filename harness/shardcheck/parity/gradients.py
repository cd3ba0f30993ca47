"""The parallel model's gradients at one moment: which are wrong, and what they have in common."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.compare import Expected, rounding
from shardcheck.oracle.layout import Piece
from shardcheck.oracle.replicas import Replicas
from shardcheck.parity.parallel_model import ParallelModel


class Gradients:
    """Each rank judges its own. After `merge`, all know of all, and must make the same calls."""

    def __init__(
        self, parallel: ParallelModel, expected: dict[str, Expected], moment: str = ""
    ) -> None:
        self._parallel, self._layout, self.expected = parallel, parallel.layout, expected
        self._topology, self._moment = parallel.subject.topology, moment
        self._parts: dict[str, list[shards.LocalShard]] = {}
        self.own: dict[str, dict[str, Any]] = {}
        """For each that is wrong here: its `text`, its `ratio` to the right one, and `hints`."""
        held = {owner: shards.settled_gradient(owner) for owner in parallel.parameters}
        for name, pieces in self._layout.pieces.items():
            self._parts[name] = self._layout.own(name, held.get)
            parts = iter(self._parts[name])
            for piece in pieces:
                part = None if held[piece.owner] is None else next(parts)
                if problem := self._problem(name, piece, held[piece.owner], part):
                    self.own.setdefault(name, self._describe(name, piece, part, problem))
        self.wrong: dict[str, tuple[int, dict[str, Any]]] = {}
        """On any rank, with the first such rank."""

    def merge(self, ranks: list[dict[str, dict[str, Any]]], order: list[str]) -> None:
        self._order = order
        for name in dict.fromkeys([*order, *self._layout.shapes]):
            for rank, own in enumerate(ranks):
                if name in own:
                    self.wrong.setdefault(name, (rank, own[name]))

    def whole(self) -> dict[str, torch.Tensor]:
        return self._layout.assemble(lambda name: self._parts.get(name, []))

    def _problem(
        self, name: str, piece: Piece, gradient: torch.Tensor | None, part: shards.LocalShard | None
    ) -> str | None:
        expected, owner = self.expected.get(name), piece.owner
        if gradient is None or part is None:
            missing = f"the optimizer's {name} has no gradient{self._moment}"
            return f"{missing}, but the unsharded model's has" if expected else None
        if expected is None:
            spurious = f"{name} has a gradient{self._moment}, but the unsharded model's has none"
            return spurious if part["values"].any() else None
        layouts = [
            (t.shape, t.dtype, shards.local(t).dtype, getattr(t, "placements", None))
            for t in (gradient, owner)
        ]
        if layouts[0] != layouts[1]:
            ours, wanted = layouts
            return f"the gradient of {name} is laid out as {ours}, and the parameter as {wanted}"
        return expected.mismatch(f"the gradient of {name}{self._moment}", part)

    def _describe(
        self, name: str, piece: Piece, part: shards.LocalShard | None, problem: str
    ) -> dict[str, Any]:
        expected = self.expected.get(name)
        ratio = 0.0 if part is None else expected and expected.ratio(part)
        hints = self._parallel.ask(lambda each: each.gradient_hints(name, piece.owner))
        return {"text": problem, "ratio": ratio, "hints": [] if self._moment else hints}

    def replicas(self, names: list[str]) -> Iterator[Replicas]:
        """Only as many as are read are gathered, so every rank must stop at the same one."""
        for name in names:
            ranks = self._parallel.subject.world.exchange(self._parts.get(name, []))
            if name in self.expected and any(ranks):
                yield Replicas(self._topology, self.expected[name], ranks)

    def follows(self, name: str, values: torch.Tensor) -> bool:
        """Whether it is a multiple of these values, on every rank."""
        other = replace(self.expected[name], values=values)
        own = [bool(other.ratio(p)) for p in self._parts.get(name, []) if p["values"].numel() > 1]
        fits = [fit for rank in self._parallel.subject.world.exchange(own) for fit in rank]
        return bool(fits) and all(fits)

    def are_wrong_from_the_start(self) -> bool:
        """In the module that backward reaches first."""
        return next(iter(self.wrong)).rpartition(".")[0] == self._order[0].rpartition(".")[0]

    def are_alike_and_no_multiple(self) -> bool:
        """Whether neither a reduction nor a division could explain the first."""
        name, (_, found) = next(iter(self.wrong.items()))
        return found["ratio"] is None and [r.disagreement() for r in self.replicas([name])] == [[]]

    def may_be_mended(self) -> bool:
        """Whether each is only waiting for a reduction or a division."""
        mendable = [r.add_up_to_a_multiple() for r in self.replicas(list(self.wrong))]
        return len(mendable) == len(self.wrong) and all(mendable)

    def common_ratio(self) -> float | None:
        """The factor by which all are wrong, if there is one."""
        ratios = [found["ratio"] for _, found in self.wrong.values()]
        if None in ratios or not self._are_all_wrong():
            return None
        return ratios[0] if max(ratios) - min(ratios) <= self.slack * abs(ratios[0]) else None

    def _are_all_wrong(self) -> bool:
        """Of those that are large enough to tell."""
        sizes = (
            e.values.numel() and e.values.abs().max() > 10 * e.allowed
            for e in self.expected.values()
        )
        return len(self.wrong) >= sum(map(bool, sizes))

    @property
    def slack(self) -> float:
        """Within which two ratios are the same."""
        return max([1e-3, *(rounding(expected.dtype) for expected in self.expected.values())])

    def explain(self, meanings: Callable[[float, float], list[str]]) -> tuple[int, str]:
        """The first that backward computed, and its rank."""
        in_model = [name for name in self._layout.shapes if name in self.wrong]
        common = self.common_ratio()
        first = next(iter(self.wrong)) if common is None else in_model[0]
        rank, found = self.wrong[first]
        lines = [found["text"]]
        if found["ratio"] and (equals := meanings(found["ratio"], self.slack)):
            lines.append(f"  {found['ratio']:.5g} is {', and '.join(equals)}")
        disagreement = [line for each in self.replicas([first]) for line in each.disagreement()]
        if disagreement and (aliases := self._parallel.subject.names.aliases(first)):
            disagreement.append(
                f"{first} is tied to {' and '.join(aliases)}, and each copy has only the gradient "
                "of its own use. Hint: sum the copies' gradients."
            )
        lines += [*disagreement, *found["hints"]]
        if others := [name for name in in_model if name != first]:
            listed = ", ".join(others[:8]) + ", ..." * (len(others) > 8)
            lines.append(f"also wrong{', by the same factor' if common else ''}: {listed}")
        return rank, "\n".join(lines)
