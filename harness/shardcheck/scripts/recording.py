"""Fills the oracle's record with a step's parameters, gradients and updates."""

from typing import Any

import torch
from torch import nn

from shardcheck.oracle import shards
from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.record import Parts, Record, Reference, settings_of
from shardcheck.oracle.tolerance import coarsest
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.session import Session
from shardcheck.scripts.store import Store


class Recorder(Listener):
    """A run with a `leader` records its own gradients and settings, and steps with the leader's.

    So each update is judged by itself, and rounding does not grow from step to step. A `jitter`
    makes the run round otherwise, to show how far that moves its results.
    """

    record: Record

    def __init__(self, session: Session, folder: str, name: str, jitter: float = 0.0) -> None:
        self.spec, self.reporter, self.store = session.spec, session.reporter, Store(folder)
        self.step, self.leader = Step(0), Reference([Record()])
        self._name, self._jitter = name, jitter
        self._own_settings: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def stored(self, part: shards.LocalShard) -> shards.LocalShard:
        try:
            if part["values"] is not None:
                return part | {"values": self.store.keep(part["values"])}
        except OSError as error:
            self.reporter.refuse(self.store.explain(error))
        return part

    def keep(self, parts: Parts, param: LocalParameter) -> None:
        parts[param.name] = [self.stored(param.piece().of(param.tensor))]

    def keep_start(self, params: list[LocalParameter]) -> None:
        trained = (each.tensor.dtype for each in params if each.tensor.requires_grad)
        self.record.dtype = coarsest(self.record.dtype, *trained)
        for each in params:
            self.record.shapes[each.name] = each.shape
            self.keep(self.record.start, each)

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        self.record.dtype = coarsest(self.record.dtype, *(t.dtype for t in tensors_in(output)))
        is_disturbed = self._jitter and next(module.children(), None) is None
        return map_tensors(self._disturbed, output) if is_disturbed else None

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
        record, settings = self.record, settings_of(update.optimizer)
        record.reduces_in = coarsest(record.reduces_in, *self.step.dtypes)
        for tensor in update.groups:
            tensor.grad = shards.settled_gradient(tensor)
        for each in update.params:
            record.settings[each.name] = settings[each.tensor]
            record.gradients[each.name] = [self.stored(each.piece().gradient(each.tensor.grad))]
        self._follow_the_leader(update)

    def _follow_the_leader(self, update: OptimizerStep) -> None:
        settings = self.leader.merged("settings")
        for each in update.params:
            whole, gradient = self.leader.whole("gradients", each.name), each.tensor.grad
            fits = whole is not None and whole.shape == each.shape
            if fits and gradient is not None and not gradient.is_sparse:
                each.piece().overwrite(gradient, self._disturbed(whole, adds=False))  # type: ignore[arg-type]
            group, ours = update.groups[each.tensor], self.record.settings[each.name]
            for key, value in settings.get(each.name, {}).items():
                if key != "optimizer" and ours.get(key, value) != value and value is not None:
                    self._own_settings.setdefault((id(group), key), (group, group[key]))
                    group[key] = int(value) if _is_count(group[key], value) else value

    def after(self, update: OptimizerStep) -> None:
        while self._own_settings:
            (_, key), (group, value) = self._own_settings.popitem()
            group[key] = value
        for each in update.params:
            self.keep(self.record.updated, each)

    def save(self) -> None:
        self.store.save(f"{self._name}{self.step.number}-{self.spec.rank}", self.record)


def _is_count(own: object, leaders: Any) -> bool:
    """A record has every number as a float, and an optimizer may use this one as a size."""
    return type(own) is int and float(leaders).is_integer()
