"""Were the parameters, the buffers, the optimizers' state and the loss scale restored?"""

from collections.abc import Iterator

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.snapshot import Part, Snapshot, StateKey
from shardcheck.resume.comparison import Ranks, StepComparison, parameters_of

_SUMMARIES = {
    Part.PARAMETER: "parameters",
    Part.OPTIMIZER: "optimizer state",
    Part.BUFFER: "buffers",
    Part.SCALER: "loss scale",
    Part.SCHEDULER: "schedulers",
}
_KINDS = {
    Part.PARAMETER: Kind.LOST_WEIGHTS,
    Part.SCALER: Kind.LOST_SCALER,
    Part.SCHEDULER: Kind.LOST_SCHEDULER,
}
_Changes = dict[StateKey, list[Difference]]


def compare(runs: StepComparison) -> None:
    """A model that takes its turn later, as a GAN's generator does, is compared at that step."""
    seen, stepped = set[StateKey](), set[str]()
    for at, (old, new) in enumerate(runs.steps):
        saved, loaded = _snapshots(runs, old, new, seen)
        keys = [key for key in saved.tensors | saved.values if key.name not in stepped]
        changed: dict[tuple[Part, str], _Changes] = {}
        for key in (key for key in keys if not at or key.part not in (Part.BUFFER, Part.SCALER)):
            runs.found.compared.append(_SUMMARIES[key.part])
            if changes := list(loaded.changes_of(key, saved)):
                changed.setdefault((key.part, key.key), {})[key] = changes
        runs.found.has_other_weights |= not at and (Part.PARAMETER, "") in changed
        runs.found.faults += [_describe(runs, each, saved, loaded) for each in changed.values()]
        seen |= {key._replace(owner=-1) for key in saved.tensors | saved.values}
        stepped |= {name for record in old.values() for name in record.updated}
    runs.found.not_compared += [
        f"the buffer {name}, a cache that the resumed run did not make again"
        for name in _unseen_caches(runs)
    ]


def _unseen_caches(runs: StepComparison) -> Iterator[str]:
    old, new = (next(iter(ranks.values())) for ranks in (runs.old, runs.new))
    return (name for name in old.buffers if name not in new.buffers)


def _snapshots(runs: StepComparison, old: Ranks, new: Ranks, seen: set[StateKey]) -> list[Snapshot]:
    _fill_empty_state(old, new)
    tensors = (
        {
            rank: {
                key: t for key, t in (parameters_of(each) | each.state).items() if key not in seen
            }
            for rank, each in ranks.items()
        }
        for ranks in (old, new)
    )
    snapshots = runs.snapshots(*tensors)
    for snapshot, ranks in zip(snapshots, (old, new), strict=True):
        for rank, record in ranks.items():
            snapshot.caches |= record.caches
            for key in (key for key in record.values if key not in seen):
                snapshot.values.setdefault(key, {})[rank] = record.values[key]
    return snapshots


def _fill_empty_state(old: Ranks, new: Ranks) -> None:
    """Fills an empty optimizer state with the zeros that it will start from.

    Other ranks may have loaded theirs.
    """
    kept = {
        key: value for each in old.values() for key, value in (each.state | each.values).items()
    }
    for key in (key for key in kept if key.part == Part.OPTIMIZER):
        for record in (record for record in new.values() if key.name in record.stateless):
            if isinstance(kept[key], tuple):
                [part], shape = record.start[key.name], record.shapes[key.name]
                record.state[key] = shape, part | {"values": torch.zeros_like(part["values"])}
            elif isinstance(kept[key], float):
                record.values[key] = 0.0


def _describe(
    runs: StepComparison, changes: _Changes, saved: Snapshot, loaded: Snapshot
) -> Difference:
    """The first change of a kind of state."""
    key, first = next(iter(changes.items()))
    ranks, text = runs.on_its_ranks(first)
    is_lost = key not in loaded.tensors and key not in loaded.values
    kind = (
        first[0].kind if first[0].kind != Kind.LOST_STATE else _KINDS.get(key.part, Kind.LOST_STATE)
    )
    if key.part == Part.OPTIMIZER and (is_lost or _is_zero(loaded, key, ranks)):
        zero = f"the optimizer's {key.key} is zero after resuming, as for {key.name}"
        kind = Kind.EMPTY_OPTIMIZER
        _, text = runs.on_its_ranks([Difference(kind, zero, each.rank) for each in first])
    elif key in loaded.tensors and (
        origin := _origin(runs, saved, key, loaded.tensors[key][1][min(ranks)])
    ):
        kind, text = origin.kind, f"{text}\n{origin.text}"
    lines = [*map(str.strip, text.splitlines())]
    lines += [f"the same for {len(changes) - 1} more"] if len(changes) > 1 else []
    lines += ["the other ranks have theirs"] if len(ranks) < len(runs.new) else []
    return Difference(kind, "\n  ".join(lines))


def _is_zero(snapshot: Snapshot, key: StateKey, ranks: set[int]) -> bool:
    if key in snapshot.values:
        return not any(torch.as_tensor(snapshot.values[key].get(rank, 0)).any() for rank in ranks)
    parts = (part for rank in ranks for part in snapshot.tensors[key][1][rank])
    return not any(part["values"].any() for part in parts)


def _origin(
    runs: StepComparison, saved: Snapshot, key: StateKey, parts: list[shards.LocalShard]
) -> Difference | None:
    """Says where wrong values came from, if that can be told."""
    if key not in saved.tensors:
        return None
    shape, ranks = saved.tensors[key]
    whole = shards.assemble([part for rank in ranks for part in rank], shape)
    for part in (part for part in parts if part["bounds"] is not None):
        old, new = shards.take(whole, part["bounds"]), part["values"]
        for dtype in (torch.bfloat16, torch.half) if old.shape == new.shape else ():
            if new.equal(old.to(dtype).to(new.dtype)):
                text = f"it was rounded to {str(dtype).removeprefix('torch.')} on the way"
                return Difference(Kind.ROUNDED_STATE, text)
        for holder, kept in (
            each for record in runs.old.values() for each in record.copies.items()
        ):
            if any(new.equal(other["values"].to(new.dtype)) for _, other in kept.values()):
                return Difference(Kind.LOADED_A_COPY, f"it has the values of {holder}")
    return None
