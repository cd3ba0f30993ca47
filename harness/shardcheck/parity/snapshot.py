"""Fills a snapshot from a parallel model and its optimizers. It is the same on every rank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardcheck.oracle.snapshot import Snapshot, is_like, is_number
from shardcheck.parity.optimizers import Optimizers
from shardcheck.parity.parallel_model import ParallelModel

_States = dict[torch.Tensor, dict[str, Any]]


def take_snapshot(parallel: ParallelModel, optimizers: Optimizers) -> Snapshot:
    layout, snapshot = parallel.layout, Snapshot()

    def gather(what: str, read: Any) -> None:
        for name, ranks in layout.gather(partial(layout.own, read=read)):
            if any(ranks):
                snapshot.tensors[what.format(name)] = layout.shapes[name], ranks

    states = {owner: optimizers.state(owner) for owner in layout.owners()}
    held = [(owner, *entry) for owner, state in states.items() for entry in state.items()]
    snapshot.left_out = any(
        not (value is None or is_number(value) or is_like(value, owner)) for owner, _, value in held
    )
    ours = {
        "keys": list({key for owner, key, value in held if is_like(value, owner)}),
        "values": dict(_own_values(parallel, optimizers, states)),
    }
    ranks = parallel.subject.world.exchange(ours)
    gather("the parameter {}", torch.detach)
    for key in sorted({key for rank in ranks for key in rank["keys"]}):
        gather(f"the optimizer's {key} of {{}}", partial(_state_like, states, key))
    for number, rank in enumerate(ranks):
        for what, value in rank["values"].items():
            snapshot.values.setdefault(what, {})[number] = value
    return snapshot


def _own_values(
    parallel: ParallelModel, optimizers: Optimizers, states: _States
) -> Iterator[tuple[str, Any]]:
    for name, buffer in parallel.buffers().items():
        yield f"the buffer {name}", buffer
    settings = optimizers.settings()
    for name, [piece, *_] in parallel.layout.pieces.items():
        for key, value in states[piece.owner].items():
            if is_number(value) and not is_like(value, piece.owner):
                yield f"the optimizer's {key} of {name}", float(value)
        for key, value in settings.get(piece.owner, {}).items():
            if key != "optimizer":
                yield f"the optimizer's setting {key} of {name}", value
    for scheduler in optimizers.schedulers:
        if hasattr(scheduler, "last_epoch"):
            what = f"the scheduler's count of steps in {type(scheduler).__name__}"
            yield what, scheduler.last_epoch


def _state_like(states: _States, key: str, owner: torch.Tensor) -> Any:
    value = states[owner].get(key)
    return value if is_like(value, owner) else None
