"""Fills a record of each of a script's steps. The reference saves its own."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.compare.request import Observe
from shardcheck.compat import patches, torch_state
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Findings
from shardcheck.oracle.masks import Replay
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.oracle.record import Record, Reference, settings_of
from shardcheck.oracle.recorder import Recorder, number
from shardcheck.oracle.shards import Piece
from shardcheck.oracle.tolerance import coarsest
from shardcheck.scripts.hooks import Listener, Step, Update
from shardcheck.scripts.models import Held
from shardcheck.scripts.reporter import Reporter
from shardcheck.translation.wrapping import stand_in
from shardcheck.world import World


class Recording(Listener):
    """A step's draws count from the last optimizer's step, since no hook may see its forward."""

    def __init__(self, world: World, reporter: Reporter, request: Observe) -> None:
        self.world, self.reporter, self.request = world, reporter, request
        self.recorder, self.record = Recorder(by_row=True), Record()
        self.recorder.install()
        kind = torch.Generator
        on_host = stand_in(kind, lambda device="cpu": kind())
        patches.replace(Reason.RANDOM, torch, "Generator", on_host)
        self._prepare(1)

    def _prepare(self, number: int) -> None:
        last = self.recorder.record
        record = Record(draws=dict(last.draws), shuffles=last.shuffles[:], dtype=last.dtype)
        record.masks = last.masks if number == 1 else []
        self.recorder.begin(record, self.replay_for(number))

    def replay_for(self, number: int) -> Replay | None:
        return None

    def name_of(self, module: str) -> str:
        """In the reference."""
        return module

    def pieces(self, held: list[Held]) -> list[tuple[str, Piece]]:
        """With the reference's names."""
        return [(each.name, each.piece()) for each in held]

    def began(self, step: Step) -> None:
        if self.record is self.recorder.record:  # What came before was only a trial.
            self._prepare(step.number)
        if torch_state.precision()[0] != "highest":
            self.reporter.changed("TF32 was off, as it would hide errors of 0.1%")
        torch_state.set_precision(("highest", False, []))
        self.step, self.record = step, self.recorder.record

    def found(self, held: list[Held]) -> None:
        record = self.record
        record.shapes |= {each.name: each.shape for each in held}
        record.dtype = coarsest(
            record.dtype, *(h.tensor.dtype for h in held if h.tensor.requires_grad)
        )
        for name, piece in self.pieces(held):
            record.start.setdefault(name, []).append(piece.of(piece.owner))

    def read(self, stream: str, data: torch.Tensor) -> None:
        self.record.inputs.setdefault(stream, []).append(shards.local_shard(data)["values"])

    def entered(self, module: nn.Module, name: str, args: Any) -> None:
        self.recorder.entered(self.name_of(name), module, args, {})

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        self.record.dtype = coarsest(self.record.dtype, *(t.dtype for t in tensors_in(output)))
        self.recorder.returned(self.name_of(name), module, (), output)

    def before(self, update: Update) -> None:
        record, settings = self.record, settings_of(update.optimizer)
        record.reduces_in = coarsest(record.reduces_in, *self.step.dtypes)
        losses = map(number, record.losses)  # Now, as a DTensor's ranks must all ask.
        record.losses = [torch.tensor(loss, dtype=torch.float64, device="cpu") for loss in losses]
        record.loss_terms = self.world.size**2 * len(record.losses)
        for tensor in update.groups:
            tensor.grad = shards.settled_gradient(tensor)
        for name, piece in self.pieces(update.held):
            record.settings[name] = settings[piece.owner]
            record.gradients.setdefault(name, []).append(piece.gradient(piece.owner.grad))

    def after(self, update: Update) -> None:
        for name, piece in self.pieces(update.held):
            self.record.updated.setdefault(name, []).append(piece.of(piece.owner))
        if self.record is self.recorder.record:
            self.record.buffers = self._buffers()
            self._prepare(self.step.number + 1)

    def _buffers(self) -> dict[str, torch.Tensor]:
        modules = (entry for model in self.step.models for entry in model.names.items())
        return {
            name: shards.local(buffer).to("cpu", copy=True)
            for module, own in modules
            for name, buffer in module.named_buffers(self.name_of(own), recurse=False)
            if buffer.layout == torch.strided and not buffer.is_meta
        }


class ReferenceRun(Recording):
    """Says which parameters it trained, so that a run cannot pass by leaving one out."""

    def ended(self) -> None:
        record, number = self.record, self.step.number
        record.computed, record.recomputed, record.taken_as_whole = {}, [], {}
        torch.save(record, Path(self.request.folder, f"{number}-{self.world.rank:05}.pt"))
        parts = ((name, part["values"]) for name, own in record.gradients.items() for part in own)
        trained = [name for name, values in parts if values is not None and values.any()]
        self.reporter.send(Findings(self.world.rank, number, facts={"trained": trained}))


def load_reference(folder: str, step: int, rank: int) -> Reference:
    """Empty past its last step. The folder is private, so its pickles are our own."""
    paths = sorted(Path(folder).glob(f"{step}-*.pt"))
    ranks = [torch.load(path, "cpu", mmap=True, weights_only=False) for path in paths] or [Record()]
    first = rank % len(ranks)
    return Reference(ranks[first:] + ranks[:first])
