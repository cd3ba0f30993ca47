"""Fills a snapshot from a parallel model and its optimizers. It is the same on every rank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardcheck.oracle.snapshot import Part, Snapshot, StateKey, is_like, is_number
from shardcheck.parity.optimizers import Optimizers
from shardcheck.parity.parallel_model import ParallelModel

_States = dict[torch.Tensor, dict[str, Any]]


def take_snapshot(parallel: ParallelModel, optimizers: Optimizers) -> Snapshot:
    layout, snapshot = parallel.layout, Snapshot()

    def gather(part: Part, key: str, read: Any) -> None:
        for name, ranks in layout.gather(partial(layout.own, read=read)):
            if any(ranks):
                snapshot.tensors[StateKey(part, name, key)] = layout.shapes[name], ranks

    states = {owner: optimizers.state(owner) for owner in layout.owners()}
    held = [(owner, *entry) for owner, state in states.items() for entry in state.items()]
    snapshot.left_out = any(
        not (value is None or is_number(value) or is_like(value, owner)) for owner, _, value in held
    )
    ours = {
        "keys": list({key for owner, key, value in held if is_like(value, owner)}),
        "values": [
            [key.part.name, key.name, key.key, value]
            for key, value in _own_values(parallel, optimizers, states)
        ],
    }
    ranks = parallel.subject.world.exchange(ours)
    gather(Part.PARAMETER, "", torch.detach)
    for key in sorted({key for rank in ranks for key in rank["keys"]}):
        gather(Part.OPTIMIZER, key, partial(_state_like, states, key))
    for number, rank in enumerate(ranks):
        for part, name, key, value in rank["values"]:
            snapshot.values.setdefault(StateKey(Part[part], name, key), {})[number] = value
    return snapshot


def _own_values(
    parallel: ParallelModel, optimizers: Optimizers, states: _States
) -> Iterator[tuple[StateKey, Any]]:
    for name, buffer in parallel.buffers().items():
        yield StateKey(Part.BUFFER, name), buffer
    settings = optimizers.settings()
    for name, [piece, *_] in parallel.layout.pieces.items():
        for key, value in states[piece.owner].items():
            if is_number(value) and not is_like(value, piece.owner):
                yield StateKey(Part.OPTIMIZER, name, key), float(value)
        for key, value in settings.get(piece.owner, {}).items():
            if key != "optimizer":
                yield StateKey(Part.SETTING, name, key), value
    for scheduler in optimizers.schedulers:
        if hasattr(scheduler, "last_epoch"):
            yield (
                StateKey(Part.SCHEDULER, type(scheduler).__name__, "count of steps"),
                scheduler.last_epoch,
            )


def _state_like(states: _States, key: str, owner: torch.Tensor) -> Any:
    value = states[owner].get(key)
    return value if is_like(value, owner) else None
