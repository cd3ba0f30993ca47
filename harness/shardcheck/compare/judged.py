"""The run that is judged: it sends what it finds in each step against the reference's record.

It takes over the reference's gradients and parameters once it has recorded its own, so that every
step starts from the same point and rounding does not grow.
"""

import gc
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset

from shardcheck.compare.matching import Match, Matching, module_names
from shardcheck.compare.recording import Recording, load_reference
from shardcheck.compare.request import Observe
from shardcheck.oracle import measures, shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.masks import Replay
from shardcheck.oracle.pytrees import map_tensors
from shardcheck.oracle.record import Moment, partly_held
from shardcheck.oracle.shards import Piece
from shardcheck.protocol.wording import dimensions_named
from shardcheck.scripts.hooks import Step, Update
from shardcheck.scripts.invariants import facts_of
from shardcheck.scripts.models import Held
from shardcheck.scripts.reporter import Reporter
from shardcheck.world import World


class JudgedRun(Recording):
    """With a `jitter`, it is the reference's twin."""

    def __init__(self, world: World, reporter: Reporter, request: Observe) -> None:
        self._load = lru_cache(2)(partial(load_reference, request.folder, rank=world.rank))
        super().__init__(world, reporter, request)
        # Ranks that only --seed has seeded would each have had a seed of their own.
        self.recorder.seeding = lambda: str(torch.initial_seed() == request.seed and world.rank + 1)

    def replay_for(self, number: int) -> Replay:
        masks = [mask for rank in self._load(number).ranks for mask in rank.masks]
        return Replay(masks, [(self.world.rank, self.world.size)])

    def name_of(self, module: str) -> str:
        return self._names(module)

    def pieces(self, held: list[Held]) -> list[tuple[str, Piece]]:
        matched = [(each, self._matches[each.name]) for each in held if each.name in self._matches]
        for each, match in matched:
            match.piece.owner = each.tensor
        return [match for _, match in matched if match.name in self._reference.shapes]

    def began(self, step: Step) -> None:
        super().began(step)
        self._reference, self._faults = self._load(step.number), list[Difference]()
        self._caveats = list[Difference]()
        if step.number == 1:
            self._matches, self._names = dict[str, Match](), module_names({})

    def found(self, held: list[Held]) -> None:
        if new := [each for each in held if each.name not in self._matches]:
            self._matches |= Matching(new, self._reference, self.world.rank).matches
            self._names = module_names(self._matches)
        for each in (each for each in new if each.name not in self._matches):
            text = (
                f"{each.name} {tuple(each.shape)} is no parameter of the reference's, by its name "
                "and shape or by its values"
            )
            self._faults.append(Difference("unmatched parameter", text, is_fault=False))
        super().found(held)
        if self.step.number > 1:
            self._take_over("start", held)

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        is_disturbed = self.request.jitter and next(module.children(), None) is None
        if is_disturbed:
            output = map_tensors(self._disturbed, output)
        super().returned(module, name, output)
        return output if is_disturbed else None

    def _disturbed(self, tensor: torch.Tensor, adds: bool = True) -> torch.Tensor:
        """Up or down by its place, so that the opposite jitter flips what this one does not.

        A sum's rounding goes by its terms, and so can change the sign of a small result.
        """
        if not (self.request.jitter and tensor.is_floating_point()):
            return tensor
        values = tensor.detach().float()
        values = values.where(values.abs() < 1e4, 0)  # Not masks.
        size = values.square().mean().sqrt() if adds else values
        local = shards.local(signs := torch.empty_like(values))
        places = torch.arange(local.numel(), device="cpu")
        local.copy_(places.square_().sin().sign().view(local.shape))
        return tensor + (signs * size * self.request.jitter).to(tensor.dtype)

    def before(self, update: Update) -> None:
        super().before(update)
        for name, piece in self.pieces(update.held):
            whole, gradient = self._reference.whole("gradients", name), piece.owner.grad
            if whole is not None and gradient is None and not whole.any():
                del self.record.gradients[name][-1]  # The update shows whether that matters.
            elif whole is not None and gradient is not None and not gradient.is_sparse:
                piece.overwrite(gradient, self._disturbed(whole, adds=False))

    def after(self, update: Update) -> None:
        super().after(update)
        self._take_over("updated", update.held)
        is_torchs = type(update.optimizer).__module__.startswith("torch.")
        has_dtensors = any(isinstance(tensor, DTensor) for tensor in update.groups)
        if update.communicated and not (is_torchs or has_dtensors):
            text = "the optimizer communicates, so gradients may not be reduced before its step"
            self._caveats.append(Difference("reduced in the step", text, is_fault=False))

    def _take_over(self, moment: Moment, held: list[Held]) -> None:
        for name, piece in self.pieces(held):
            if (whole := self._reference.whole(moment, name)) is not None:
                piece.overwrite(piece.owner, whole)

    def ended(self) -> None:
        reference, record, world = self._reference, self.record, self.world
        found = measures.findings_of(reference, record, world.rank, world.size, self.step.number)
        whole = {*record.calls} - partly_held(reference.shapes, record.start)
        found.measures += measures.activations(reference, record, world.rank, whole)
        found.faults, found.caveats = self._faults + found.faults, found.caveats + self._caveats
        found.may_weigh_gradients = not any(model.data_parallel for model in self.step.models)
        joins = world.size > len(reference.ranks)
        if found.reading:
            found.reading.splits_a_stream = world.size != len(reference.ranks) and _has_a_stream()
        found.facts |= measures.facts_of(record) | facts_of(self.step) | dict(self._mesh_facts())
        found.facts |= {"joins batches": joins, "gather": self.step.gather}
        if len(record.buffers) > sum(measure.kind == "buffer" for measure in found.measures):
            self.reporter.note("buffers that are no part of the reference's")
        for text in self.recorder.not_compared:
            self.reporter.note(text)
        for text in self.recorder.changed:
            self.reporter.changed(text)
        self.reporter.send(found)

    def _mesh_facts(self) -> Iterator[tuple[str, dict[str, int]]]:
        sizes, place = {"the number of ranks": self.world.size}, {}
        tensors = (held.tensor for held in self.step.held())
        for mesh in {t.device_mesh for t in tensors if isinstance(t, DTensor)}:
            dimensions = mesh.mesh_dim_names or (), mesh.shape, mesh.get_coordinate() or ()
            for name, size, at in zip(*dimensions, strict=False):
                sizes[f"the size of {dimensions_named([name])}"], place[name] = size, at
        yield from (("sizes", sizes), ("place", place))


@cache
def _has_a_stream() -> bool:
    """Loaders are of too many classes for a hook."""
    return any(issubclass(type(each), IterableDataset) for each in gc.get_objects())
