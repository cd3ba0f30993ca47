"""The reference's side: it reads what the ranks read, and starts each step where they did."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from shardcheck.compare import settings
from shardcheck.compare.data import SourceKind
from shardcheck.compare.data_capture import CapturedData
from shardcheck.compare.data_replay import DataReplay
from shardcheck.compare.late_reduction import load_step
from shardcheck.compare.parameter_matching import Match, matched, renamed
from shardcheck.compare.record import BySample, CompareRecord
from shardcheck.compare.recording import CompareRecorder
from shardcheck.compare.trials import Replayed
from shardcheck.compat import patches, scalers, tensors
from shardcheck.compat.patches import Reason
from shardcheck.launch.limits import usable_cores
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.masks import MaskAssembly
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.record import Activation, Moment, Record, Reference
from shardcheck.protocol.compare import RecordComparison, TakesTurns
from shardcheck.scripts.hooks import OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.session import Session

_MOST_ROWS, _COLUMNS = 2**14, 32
"""So many rows and columns of an output's gradient are kept."""
_ELEMENTS_PER_THREAD = 2**20
"""A model with fewer parameters than this for each thread gains nothing from them."""


class ReferenceRecorder(CompareRecorder):
    """Runs as its `Replay` says. It goes on past the ranks' steps if its schedule must be seen."""

    def __init__(self, session: Session, order: RecordComparison) -> None:
        super().__init__(session, order)
        assert order.replay
        job, self._replay, spec = session.request.whole_job, order.replay, self.spec
        data = self.store.load("later-data" if job else "data")
        self._last_step = max(job.plan) if job and job.plan else session.request.steps or 0
        self._replayed, self._has_own_start = list[Replayed](), False
        left_out = None if self._replay.at_entry else SourceKind.ENTRY
        taken = {
            r: {s: t for s, t in own[0].items() if s.kind != left_out} for r, own in data.items()
        }
        if spec.size > len(data):  # A share cannot be split, so it reads for itself.
            taken = {rank: {} for rank in data}
        self._shares = shares = CapturedData(taken)
        self._their_skips, share = data[0][1], self._replay.share
        chosen = list(range(shares.count)) if share is None else [share]
        if spec.size > 1:  # Each of its ranks stands for as many of theirs.
            ours = [r for r in shares.of_rank if r * spec.size // len(data) == spec.rank]
            chosen = sorted({shares.of_rank[rank] for rank in ours}) or [0]
        self._chosen, self._matches = chosen, dict[int, dict[str, Match]]()
        self.sources = self._giving = DataReplay(
            self.recorder, session, shares, chosen, self._replay.in_turn
        )
        self._load = lru_cache(2)(
            lambda number: load_step(self.store, number) if number <= self._last_step else {}
        )
        for loss in ("cross_entropy", "nll_loss"):
            patches.wrap(Reason.RECORD, functional, loss, self._count_targets)
        patches.wrap(Reason.RECORD, torch.amp.GradScaler, "__init__", scalers.with_headroom)
        self._prepare(1)

    def _noted(self, record: CompareRecord) -> Replayed:
        record.replayed = record.replayed or Replayed()
        return record.replayed

    def _count_targets(
        self, original: Callable[..., Any], input: Any, target: Any, *args: Any, **options: Any
    ) -> Any:
        if type(target) is torch.Tensor and input.requires_grad and not target.is_floating_point():
            counted = int((target != options.get("ignore_index", -100)).sum())
            noted, is_mean = self._noted(self.next), options.get("reduction", "mean") == "mean"
            noted.targets += counted
            noted.averaged_targets += counted * is_mean
        return original(input, target, *args, **options)

    def _theirs(self, number: int) -> dict[int, Record]:
        """Returns the ranks' records of a step, with our names of parameters.

        The rank that we stand for comes first.
        """
        ranks = self._load(number)
        first = [r for r in ranks if self._shares.of_rank[r] in self._chosen][:1]
        first = [self.spec.rank] if len(ranks) == self.spec.size else first
        return {rank: renamed(ranks[rank], self._matches.get(rank)) for rank in (*first, *ranks)}

    def masks_for(self, number: int) -> MaskAssembly:
        ranks = self._theirs(number).items()
        own = {r: each.masks for r, each in ranks if self._shares.of_rank[r] in self._chosen}
        self._assembly = MaskAssembly(own, lambda: self._giving.has_padded)
        return self._assembly

    def must_skip(self, overflows: bool) -> bool:
        """Skips the steps that the ranks' scaler skipped, as the two round differently."""
        at = len(self.skips)
        skips = self._their_skips[at] if at < len(self._their_skips) else overflows
        if overflows and not skips:
            self.reporter.refuse("its gradients overflow in a step in which the ranks' do not")
        return skips

    def began(self, step: Step) -> None:
        super().began(step)
        self.record.ranks_mask_seeds = self._assembly.parts
        self._outputs = Counter[tuple[str, int]]()

    def found(self, params: list[LocalParameter]) -> None:
        super().found(params)
        number, elements = self.step.number, sum(each.shape.numel() for each in self.step.params())
        threads = min(usable_cores() // self.spec.size, elements // _ELEMENTS_PER_THREAD)
        torch.set_num_threads(max(threads, 1))
        for rank, theirs in self._load(number).items():
            known = self._matches.setdefault(rank, {})
            known |= matched(theirs, self.record, known, rank, by_value=self.spec.size == 1)
        ranks = self._theirs(number)
        self.leader = Reference([*ranks.values()] or [Record()])
        if number == 1:
            self._assembly.rename({rank: each.masks for rank, each in ranks.items()})
            for each in (each for each in params if each.name == self._replay.traced):
                (each.tensor if each.working is None else each.working).register_hook(self._trace)
        # After steps that were not recorded, our values are older than the ranks'.
        is_own_start = bool(self._load(number - 1)) if number > 1 else self._shows_a_fault(params)
        self._has_own_start = is_own_start
        taken_over = self._on_another_schedule(params) if is_own_start else params
        self._take_over("start", params)
        for each in taken_over:
            self.keep(self.record.start, each)

    def _on_another_schedule(self, params: list[LocalParameter]) -> list[LocalParameter]:
        """Returns the parameters that the script itself moves, if our epochs have another length.

        A teacher's momentum may follow the share of the job that is done, as a learning rate does.
        """
        if not self._replayed or self._replayed[0].growth == 1:
            return []
        stepped = {name for step in self._replayed for name in step.settings}
        moved = [p for p in params if p.name not in stepped and not self._is_the_ranks(p)]
        if moved:
            self.reporter.changed(
                f"the reference took the ranks' values of {moved[0].name} and its like, which "
                "change without an optimizer"
            )
        return moved

    def _is_the_ranks(self, param: LocalParameter) -> bool:
        ours, theirs = (
            r.whole("start", param.name) for r in (Reference([self.record]), self.leader)
        )
        return ours is None or theirs is None or ours.equal(theirs.to(ours.dtype))

    def _trace(self, gradient: torch.Tensor) -> None:
        sample = [float(gradient[tuple(at)].real) for at in self._replay.elements]
        self._noted(self.record).traced.append(sample)

    def _shows_a_fault(self, params: list[LocalParameter]) -> bool:
        """Whether our own initial values are a measure: the first rank's are, from one seed."""
        if len({rank.seed for rank in self._load(1).values()}) > 1 or self.spec.size > 1:
            return False
        if any(match.is_guessed for own in self._matches.values() for match in own.values()):
            return False  # Each rank has initialised its slices by itself.
        own = Reference([self.record])
        return all(
            (whole := own.whole("start", each.name)) is not None
            and shards.take(whole, part["bounds"]).to(part["values"].dtype).equal(part["values"])
            for each in params
            for part in self.leader.own.start.get(each.name, ())
            if part["bounds"] is not None
        )

    def _take_over(self, moment: Moment, params: list[LocalParameter]) -> None:
        for each in params:
            if (
                self.leader.shapes.get(each.name) == each.shape
                and (whole := self.leader.whole(moment, each.name)) is not None
            ):
                each.piece().overwrite(each.tensor, whole)
                if each.working is not None and each.working.numel() == whole.numel():
                    each.working.data.copy_(whole.view_as(each.working))

    def start_buffers(self, buffers: dict[str, torch.Tensor]) -> None:
        """Takes over the ranks' buffers. A saved one may start at random, as spectral norm's do."""
        theirs, kept = self.leader.merged("start_buffers"), set[str]()
        if self.step.number == 1:
            kept = set(buffers) if self._has_own_start else self.step.unsaved_buffers()
        for name, buffer in buffers.items():
            if name in theirs and theirs[name].shape == buffer.shape and name not in kept:
                buffer.data.copy_(theirs[name])
        super().start_buffers(buffers)

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        """Keeps each output's gradient by sample, to see later whether samples interact.

        Only one process on joined batches, or on a share, need show if samples interact.
        """
        is_split = self._shares.count > 1 and self.spec.size == 1 and not self._replay.jitter
        for place, tensor in enumerate(tensors_in(output) if is_split else ()):
            is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
            is_plain = is_plain and tensor.is_floating_point() and not tensor.is_nested
            if is_plain and tensor.grad_fn and tensor.ndim and not tensors.in_backward():
                self._outputs[name, place] += 1
                where = Activation(name, "output", place, self._outputs[name, place])
                _follow_by_sample(self.record, where, tensor)
        return super().returned(module, name, output)

    def before(self, update: OptimizerStep) -> None:
        theirs, is_a_share = (
            max(len(r.losses) for r in self.leader.ranks),
            self._replay.share is not None,
        )
        shares = self._shares.count if is_a_share else len(self._chosen)
        may_take_turns = (is_a_share or self._giving.has_grown) and not self._replay.in_turn
        if may_take_turns and 0 < theirs < theirs * shares == len(self.record.losses):
            self.reporter.send(TakesTurns())
            self.reporter.refuse("the reference takes as many microbatches as all ranks together")
        super().before(update)

    def after(self, update: OptimizerStep) -> None:
        super().after(update)
        self._take_over("updated", update.params)
        noted, giving = self._noted(self.record), self._giving
        noted.shares, noted.has_ended = self._shares.of_rank, giving.has_ended
        noted.has_loader = self._shares.has_loader
        noted.has_grown, noted.has_shrunk = giving.has_grown, giving.has_shrunk
        noted.has_padded, noted.settings = giving.has_padded, self.record.settings
        noted.ranks_settings = self.leader.merged("settings")
        if self._replay.share is not None and not giving.has_shrunk:
            noted.growth = self._shares.count
        elif giving.has_grown:
            noted.growth = len(self._chosen)
        self._replayed[self.step.number - 1 :] = [noted]
        is_plain = not (self._replay.share or self._replay.jitter or self._replay.traced)
        if is_plain and self.step.number >= self._last_step:
            self.step.goes_on = self.step.number < settings.steps_needed(self._replayed)

    def stored(self, part: shards.LocalShard) -> shards.LocalShard:
        is_compared = self.step.number <= self._last_step
        return super().stored(part if is_compared else part | {"values": None})

    def ended(self) -> None:
        record = self.record
        if self._giving.unmet or record.lost_mask:
            what = f"the dropout at {record.lost_mask[0]}" if record.lost_mask else "what it draws"
            text = f"the reference's model could not be given the ranks' random numbers for {what}"
            kind = Kind.LOST_MASK if record.lost_mask else Kind.OTHER_DRAWS
            record.caveats.append(Difference(kind, text, is_fault=False))
        record.matches = self._matches
        record.facts[Fact.ONE_BATCH] = self._shares.has_loader and self._shares.count == 1
        if self.step.number > self._last_step:
            self.record = CompareRecord(replayed=record.replayed)
        super().ended()


def _by_sample(tensor: torch.Tensor) -> torch.Tensor:
    width = tensor.size(-1) if tensor.ndim > 1 else 1
    return tensor.detach().reshape(len(tensor), -1, width)[..., :_COLUMNS]


def _follow_by_sample(record: CompareRecord, where: Activation, output: torch.Tensor) -> None:
    def keep(gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided:
            sums = _by_sample(gradient).float().sum(1)
            record.output_gradients[where] = BySample(values.cpu(), sums.cpu())

    if output.numel() and len(output) <= _MOST_ROWS:
        values = _by_sample(output)[:, 0].to(torch.float32, copy=True)
        output.register_hook(keep)
