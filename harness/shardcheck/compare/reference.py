"""The reference's side: it reads what the ranks read, and starts each step where they did.

Once it has recorded its own gradients it takes over theirs, so that an update is judged by itself.
"""

import os
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from shardcheck.compare.data import ENTRY, CapturedData, DataReplay
from shardcheck.compare.parameter_matching import Match, matched, renamed
from shardcheck.compare.recording import CompareRecorder
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.masks import MaskAssembly
from shardcheck.oracle.pytrees import map_tensors
from shardcheck.oracle.record import Moment, Record, Reference
from shardcheck.protocol.messages import RankSpec
from shardcheck.protocol.scripts import TAKES_TURNS
from shardcheck.scripts.hooks import OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.reporter import Reporter


class ReferenceRecorder(CompareRecorder):
    """With a `share`, it gets only that part of the data. A `jitter` makes it round otherwise.

    `traced` is a parameter's name and some of its elements, to keep of each backward's gradient.
    """

    def __init__(
        self,
        spec: RankSpec,
        reporter: Reporter,
        folder: str,
        name: str,
        share: int | None = None,
        in_turn: bool = False,
        at_entry: bool = False,
        jitter: float = 0.0,
        traced: tuple[str, list[list[int]]] = ("", []),
    ) -> None:
        super().__init__(spec, reporter, folder, name)
        torch.set_num_threads(max((os.cpu_count() or 1) // spec.size, 1))
        data, self._jitter, self._may_take_turns = self.store.load("data"), jitter, not in_turn
        taken = {
            r: {s: t for s, t in own[0].items() if at_entry or not s.startswith(ENTRY)}
            for r, own in data.items()
        }
        if spec.size > len(data):  # A share cannot be split, so it reads for itself.
            taken = {rank: {} for rank in data}
        self._shares = shares = CapturedData(taken)
        self._their_skips, self._traced = data[0][1], traced
        chosen = list(range(shares.count)) if share is None else [share]
        if spec.size > 1:  # Each of its ranks stands for as many of theirs.
            ours = [r for r in shares.of_rank if r * spec.size // len(data) == spec.rank]
            chosen = sorted({shares.of_rank[rank] for rank in ours}) or [0]
        self._chosen, self._matches = chosen, dict[int, dict[str, Match]]()
        self.sources = self._giving = DataReplay(
            self.recorder, shares, chosen, in_turn, self.refuse
        )
        self._load = lru_cache(2)(lambda number: self.store.load(f"ranks{number}"))
        self._prepare(1)

    def _theirs(self, number: int) -> dict[int, Record]:
        """In our names. Our counterpart comes first."""
        ranks = self._load(number)
        first = [r for r in ranks if self._shares.of_rank[r] in self._chosen][:1]
        first = [self.spec.rank] if len(ranks) == self.spec.size else first
        return {rank: renamed(ranks[rank], self._matches.get(rank)) for rank in (*first, *ranks)}

    def masks_for(self, number: int) -> MaskAssembly:
        ranks = self._theirs(number).items()
        own = {r: each.masks for r, each in ranks if self._shares.of_rank[r] in self._chosen}
        self._assembly = MaskAssembly(own)
        return self._assembly

    def must_skip(self, overflows: bool) -> bool:
        """Another device may overflow at another scale."""
        return (
            self._their_skips[at] if (at := len(self.skips)) < len(self._their_skips) else overflows
        )

    def began(self, step: Step) -> None:
        super().began(step)
        self.record.facts["masks"] = self._assembly.parts

    def found(self, params: list[LocalParameter]) -> None:
        super().found(params)
        number = self.step.number
        for rank, theirs in self._load(number).items():
            known = self._matches.setdefault(rank, {})
            known |= matched(theirs, self.record, known, rank, by_value=self.spec.size == 1)
        ranks = self._theirs(number)
        self._ranks = Reference([*ranks.values()] or [Record()])
        if number == 1:
            self._assembly.rename({rank: each.masks for rank, each in ranks.items()})
            for each in (each for each in params if each.name == self._traced[0]):
                (each.tensor if each.working is None else each.working).register_hook(self._trace)
        is_own_start = number > 1 or self._shows_a_fault(params)
        self._take_over("start", params)
        for each in () if is_own_start else params:
            self.keep(self.record.start, each.name, each.piece().of(each.tensor))

    def _trace(self, gradient: torch.Tensor) -> None:
        sample = [float(gradient[tuple(at)].real) for at in self._traced[1]]
        self.record.facts.setdefault("traced", []).append(sample)

    def _shows_a_fault(self, params: list[LocalParameter]) -> bool:
        """Whether our own initial values are a measure: the first rank's are, from one seed."""
        if len({rank.facts.get("seed") for rank in self._ranks.ranks}) > 1 or self.spec.size > 1:
            return False
        own = Reference([self.record])
        return all(
            (whole := own.whole("start", each.name)) is not None
            and shards.take(whole, part["bounds"]).to(part["values"].dtype).equal(part["values"])
            for each in params
            for part in self._ranks.own.start.get(each.name, ())
            if part["bounds"] is not None
        )

    def _take_over(self, moment: Moment, params: list[LocalParameter]) -> None:
        for each in params:
            if (
                self._ranks.shapes.get(each.name) == each.shape
                and (whole := self._ranks.whole(moment, each.name)) is not None
            ):
                each.piece().overwrite(each.tensor, whole)
                if each.working is not None and each.working.numel() == whole.numel():
                    each.working.data.copy_(whole.view_as(each.working))

    def start_buffers(self, buffers: dict[str, torch.Tensor]) -> None:
        theirs = self._ranks.merged("start_buffers")
        for name, buffer in buffers.items():
            if name in theirs and theirs[name].shape == buffer.shape and self.step.number > 1:
                buffer.data.copy_(theirs[name])

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        is_disturbed = self._jitter and next(module.children(), None) is None
        if is_disturbed:
            output = map_tensors(self._disturbed, output)
        super().returned(module, name, output)
        return output if is_disturbed else None

    def _disturbed(self, tensor: torch.Tensor, adds: bool = True) -> torch.Tensor:
        """Up or down by its place, so that the opposite jitter flips what this one does not.

        A sum's rounding goes by its terms, and so can change the sign of a small result.
        """
        if not (self._jitter and tensor.is_floating_point()):
            return tensor
        values = tensor.detach().float()
        values = values.where(values.abs() < 1e4, 0)  # Not masks.
        size = values.square().mean().sqrt() if adds else values
        local = shards.local(signs := torch.empty_like(values))
        places = torch.arange(local.numel(), device="cpu")
        local.copy_(places.square_().sin().sign().view(local.shape))
        return tensor + (signs * size * self._jitter).to(tensor.dtype)

    def before(self, update: OptimizerStep) -> None:
        theirs, shares = max(len(rank.losses) for rank in self._ranks.ranks), len(self._chosen)
        if (
            self._may_take_turns
            and self._giving.has_grown
            and 0 < theirs * shares == len(self.record.losses)
        ):
            self.refuse(TAKES_TURNS)
        super().before(update)
        settings, self._own_settings = self._ranks.merged("settings"), dict[tuple[int, str], Any]()
        for each in update.params:
            whole, gradient = self._ranks.whole("gradients", each.name), each.tensor.grad
            if (
                whole is not None
                and whole.shape == each.shape
                and gradient is not None
                and not gradient.is_sparse
            ):
                each.piece().overwrite(gradient, self._disturbed(whole, adds=False))
            group, ours = update.groups[each.tensor], self.record.settings[each.name]
            for key, value in settings.get(each.name, {}).items():
                if key != "optimizer" and ours.get(key, value) != value and value is not None:
                    self._own_settings.setdefault((id(group), key), (group, group[key]))
                    group[key] = value

    def after(self, update: OptimizerStep) -> None:
        for (_, key), (group, value) in self._own_settings.items():
            group[key] = value
        super().after(update)
        self._take_over("updated", update.params)

    def ended(self) -> None:
        record, giving = self.record, self._giving
        if giving.unmet or record.lost_mask:
            what = f"the dropout at {record.lost_mask[0]}" if record.lost_mask else "what it draws"
            text = f"the reference's model could not be given the ranks' random numbers for {what}"
            record.caveats.append(
                Difference("lost mask" if record.lost_mask else "other draws", text, is_fault=False)
            )
        record.facts |= {"matches": self._matches, "shares": self._shares.of_rank}
        record.facts |= {"has grown": giving.has_grown, "has ended": giving.has_ended}
        record.facts |= {"has shrunk": giving.has_shrunk, "has padded": giving.has_padded}
        record.facts["one batch"] = self._shares.has_loader and self._shares.count == 1
        super().ended()
