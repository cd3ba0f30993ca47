"""The side of a comparison that is judged: it measures each tensor against the reference's.

Then it takes over the reference's gradients and parameters, so that every step starts from the
same point and rounding does not grow. The controller decides what is too far.
"""

import gc
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset

from shardcheck.compat import ddp
from shardcheck.oracle import masks, randomness, shards
from shardcheck.oracle.compare import Expected, dtype_name, largest, rounding
from shardcheck.oracle.locating import ordinary
from shardcheck.oracle.pytrees import map_tensors
from shardcheck.oracle.topology import dimensions_named
from shardcheck.parallelisms.ddp import HAS_A_HOOK
from shardcheck.parity.optimizers import settings_of
from shardcheck.protocol.scripts import Compared, Measure
from shardcheck.scripts import forward
from shardcheck.scripts.forward import measure
from shardcheck.scripts.hooks import Step, Update
from shardcheck.scripts.matching import Match, Matching, module_of
from shardcheck.scripts.models import Held
from shardcheck.scripts.observing import Observer
from shardcheck.scripts.records import Reference

_AFTER_ALL = 10**9


class Follower(Observer):
    """Sends a `Compared` after each optimizer's step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._matches: dict[str, Match] = {}
        self._modules: dict[str, str] | None = None
        """The reference's names, once any has turned out to differ."""

    def began(self, step: Step) -> None:
        super().began(step)
        if step.number == 1:
            self._matches = {}
        self._reference = Reference(self.request.folder, step.number, self.world.rank)
        self._order = {name: place for place, name in enumerate(self._reference.shapes)}
        self._compared, self._replay = Compared(step.number), self._new_replay()
        self._has_dropped, self.draws.masks = False, self._kept

    def _new_replay(self) -> masks.Replay:
        recorded = (mask for record in self._reference.ranks for mask in record.masks)
        recording = masks.Recording(masks.Mask(ordinary(seen), kept) for seen, kept in recorded)
        return masks.Replay(recording, self._dtype, "", 0, [(self.world.rank, self.world.size)])

    def _kept(self, input: torch.Tensor, draw: randomness.Draw) -> torch.Tensor:
        self._has_dropped = True
        return self._replay(input, draw)

    @property
    def _dtype(self) -> torch.dtype:
        names = (record.dtype for record in (self.seen, *self._reference.ranks))
        return max((getattr(torch, name) for name in names), key=rounding)

    def found(self, held: list[Held]) -> None:
        super().found(held)
        new = [each for each in held if each.name not in self._matches]
        if new:
            self._match(new)
        for each, (name, piece) in self._matched(held):
            piece.owner = each.tensor
            start = self._reference.whole("start", name)
            assert start is not None
            part = piece.of(each.tensor)
            dtype = max(start.dtype, each.tensor.dtype, key=rounding)
            expected = Expected(start, rounding(dtype) * largest(start), dtype)
            self._measure("initial value", name, expected, part)
            if self.step.number > 1:
                piece.overwrite(each.tensor, start)

    def _match(self, held: list[Held]) -> None:
        matching = Matching(held, self._reference, self.world.rank)
        self._matches |= matching.matches
        if matching.is_renamed:
            self._modules = {module_of(own): module_of(m.name) for own, m in self._matches.items()}
        if lost := next((each for each in held if each.name not in self._matches), None):
            self._compared.obstacle = (
                f"{lost.name} {tuple(lost.shape)} is no parameter of the reference's, by its name "
                "and shape or by its values. Hint: build the whole model from one seed, and then "
                "split it; or give the reference as many ranks, with --reference-size."
            )

    def _matched(self, held: list[Held]) -> Iterator[tuple[Held, Match]]:
        for each in held:
            if (match := self._matches.get(each.name)) and match.name in self._order:
                yield each, match

    def _measure(self, kind: str, name: str, expected: Expected, part: shards.LocalShard) -> None:
        if part["bounds"] is not None and part["values"].numel():
            self._compared.measures.append(measure(kind, name, self._order[name], expected, part))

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
        signs = torch.empty_like(values)
        local = shards.local(signs)
        local.copy_(
            torch.arange(local.numel(), device="cpu").square_().sin().sign().view(local.shape)
        )
        return tensor + (signs * size * self.request.jitter).to(tensor.dtype)

    def before(self, update: Update) -> None:
        super().before(update)
        if not self.step.stepped:
            self._measure_forward()
        self._measure_gradients(update)
        for each, (name, _) in self._matched(update.held):
            own, theirs = settings_of(update.groups[each.tensor]), self._reference.settings(name)
            self._compared.measures += _settings(name, self._order[name], own, theirs)

    def _measure_forward(self) -> None:
        compared, reference = self._compared, self._reference
        measures, compared.reading = forward.inputs(self.seen, reference)
        measures += forward.activations(
            self.seen, reference, self._modules, self.kinds, self._dtype
        )
        if len(self.seen.norms) == len(reference.own.norms):
            pairs = enumerate(zip(self.seen.norms, reference.own.norms, strict=True))
            measures += (_norm(n, ours, theirs, self._dtype) for n, (ours, theirs) in pairs)
        if reading := compared.reading:
            reading.shuffles, reading.reference_shuffles = (
                self.draws.shuffles,
                reference.own.shuffles,
            )
            is_wider = self.world.size != len(reference.ranks)
            reading.splits_a_stream = is_wider and _has_a_stream()
        compared.measures += measures
        self.seen.inputs.clear()
        self.seen.outputs.clear()

    def _measure_gradients(self, update: Update) -> None:
        reference, dtype = self._reference, self._dtype
        parts = (part for record in reference.ranks for part in record.gradients.values())
        top = max((largest(part["values"]) for part in parts), default=0.0)
        for tensor in update.groups:
            tensor.grad = shards.settled_gradient(tensor)
        has_hook = any(ddp.has_communication_hook(w) for m in self.step.models for w in m.wrappers)
        for each, (name, piece) in self._matched(update.held):
            whole, gradient = reference.whole("gradients", name), each.tensor.grad
            if whole is None and (gradient is None or not reference.has("updated", name)):
                continue
            whole = torch.zeros(reference.shapes[name], device="cpu") if whole is None else whole
            part = piece.of(torch.zeros_like(each.tensor) if gradient is None else gradient)
            # A gradient that is zero on paper, as a key's bias, holds only the rounding of others.
            scale = largest(whole) if largest(whole) > top * 1e-5 else top / 10
            before = len(self._compared.measures)
            self._measure("gradient", name, Expected(whole, rounding(dtype) * scale, dtype), part)
            for found in self._compared.measures[before:]:
                found.hint = "it has no gradient on this rank" if gradient is None else ""
                found.hint = found.hint or HAS_A_HOOK * has_hook
                self._add_products(shards.take(whole, part["bounds"]), part["values"])
            if gradient is not None and not gradient.is_sparse:
                piece.overwrite(gradient, self._disturbed(whole, adds=False))

    def _add_products(self, theirs: torch.Tensor, ours: torch.Tensor) -> None:
        x, y = (tensor.real.flatten().double() for tensor in (theirs, ours))
        for place, product in enumerate((x @ x, x @ y, y @ y)):
            self._compared.products[place] += float(product)

    def after(self, update: Update) -> None:
        for each, (name, piece) in self._matched(update.held):
            start, updated = (self._reference.whole(at, name) for at in ("start", "updated"))
            if start is not None and updated is not None:
                self._measure_update(name, start, updated, piece.of(each.tensor))
                piece.overwrite(each.tensor, updated)
        compared, self._compared = self._compared, Compared(self.step.number)
        compared.dtype, compared.epsilon = dtype_name(self._dtype), torch.finfo(self._dtype).eps
        compared.numbers, compared.excuse = self._numbers(), next(self._excuses(update), "")
        compared.dropout = "lost" if self._replay.lost else "replayed" if self._has_dropped else ""
        self.reporter.send(compared)

    def _measure_update(
        self, name: str, start: torch.Tensor, updated: torch.Tensor, part: shards.LocalShard
    ) -> None:
        if part["bounds"] is None or not updated.is_floating_point():
            return
        dtype = max(updated.dtype, part["values"].dtype, key=rounding)
        change = updated.double() - start
        allowed = 5 * rounding(dtype) * largest(change) + 2 * torch.finfo(dtype).eps * largest(
            updated
        )
        moved = part["values"].double() - shards.take(start, part["bounds"])
        self._measure("update", name, Expected(change, allowed, dtype), part | {"values": moved})

    def _numbers(self) -> dict[str, int]:
        numbers = {"the number of ranks": self.world.size}
        tensors = (held.tensor for held in self.step.held())
        for mesh in {
            id(t.device_mesh): t.device_mesh for t in tensors if isinstance(t, DTensor)
        }.values():
            for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
                numbers[f"the size of {dimensions_named([name])}"] = size
        return numbers | {"the number of microbatches": max(self.step.calls.values(), default=1)}

    def _excuses(self, update: Update) -> Iterator[str]:
        theirs = self._reference.own
        for line, drawn in self.draws.counts.items():
            if theirs.draws.get(line, drawn) != drawn:
                yield (
                    f"{line} draws {drawn} random numbers on a rank and {theirs.draws[line]} in "
                    "the reference, so the two get different ones. Hint: draw for the whole batch, "
                    "and take each rank's share; or use --reference-size."
                )
        is_torchs = type(update.optimizer).__module__.startswith("torch.")
        has_dtensors = any(isinstance(tensor, DTensor) for tensor in update.groups)
        if update.communicated and not (is_torchs or has_dtensors):
            yield "the optimizer communicates, so gradients may not be reduced before its step"


@cache
def _has_a_stream() -> bool:
    """Loaders are of too many classes for a hook."""
    return any(issubclass(type(each), IterableDataset) for each in gc.get_objects())


def _settings(name: str, order: int, own: dict[str, Any], theirs: dict[str, Any]) -> list[Measure]:
    measures = []
    for key in own.keys() & theirs.keys():
        numbers = [_flat(settings[key]) for settings in (own, theirs)]
        for ours, wanted in zip(*numbers, strict=False):
            if key == "lr" or not math.isclose(ours, wanted):
                what = f"{'learning rate' if key == 'lr' else key} of {name}"
                place = order if key == "lr" else _AFTER_ALL + order
                measures.append(_number("setting", what, place, ours, wanted, 1e-6))
    return measures


def _flat(value: Any) -> list[float]:
    return [
        number for number in (value if isinstance(value, list) else [value]) if number is not None
    ]


def _norm(order: int, ours: list[float], theirs: list[float], dtype: torch.dtype) -> Measure:
    """A script may scale the limit as it does the gradients."""
    norm = ours[0] * theirs[1] / ours[1] if ours[1] else ours[0]
    return _number("clipping norm", "the gradients", order, norm, theirs[0], 5 * rounding(dtype))


def _number(kind: str, name: str, order: int, ours: float, theirs: float, share: float) -> Measure:
    error, detail = abs(ours - theirs), f"got {ours:.7g}, expected {theirs:.7g}"
    ratio = ours / theirs if theirs else None
    return Measure(kind, name, order, error, share * abs(theirs), abs(theirs), detail, ratio)
