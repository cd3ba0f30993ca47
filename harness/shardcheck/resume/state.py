"""Were the parameters, the buffers, the optimizer's state and the loss scale restored?"""

import re
from collections.abc import Iterator

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.snapshot import Snapshot
from shardcheck.protocol.wording import name_ranks
from shardcheck.resume.comparison import StepComparison

_SUMMARIES = {"parameter": "parameters", "buffer": "buffers", "optimizer's": "optimizer state"}
_NO_STATE = "the optimizer's state was not saved, not loaded, or loaded into another optimizer"


def compare(runs: StepComparison) -> None:
    _fill_empty_state(runs)
    saved, loaded = _snapshots(runs)
    changed: dict[str, dict[str, list[str]]] = {}
    for what in saved.tensors | saved.values:
        kind = re.sub(r"^(the (?:parameter|buffer)|the optimizer's \S+) .*", r"\1", what)
        if kind == "the buffer" and what not in loaded.values:  # A cache, made on first use.
            continue
        runs.found.compared.append(_SUMMARIES.get(kind.split()[1], "loss scale"))
        if texts := [each.text for each in loaded.changes_of(what, saved)]:
            changed.setdefault(kind, {})[what] = texts
    runs.found.has_other_weights = "the parameter" in changed
    for kind, changes in changed.items():
        lines = list(_describe(runs, kind, changes, saved, loaded))
        is_told = _NO_STATE in lines and any(_NO_STATE in each for each in runs.found.faults)
        runs.found.faults.append("\n  ".join(lines[:1] if is_told else lines))


def _fill_empty_state(runs: StepComparison) -> None:
    """With the zeros that the optimizer will start from. Other ranks may have loaded theirs."""
    kept = {w: v for old in runs.old.values() for w, v in (old.state | old.values).items()}
    for what in (what for what in kept if what.startswith("the optimizer's")):
        name = what.partition(" of ")[2]
        for record in (record for record in runs.new.values() if name in record.stateless):
            shape, part = record.state[f"the parameter {name}"]
            if isinstance(kept[what], tuple):
                record.state[what] = shape, part | {"values": torch.zeros_like(part["values"])}
            elif isinstance(kept[what], float):
                record.values[what] = 0.0


def _snapshots(runs: StepComparison) -> list[Snapshot]:
    both = runs.old, runs.new
    snapshots = runs.snapshots(*({r: each.state for r, each in ranks.items()} for ranks in both))
    for snapshot, ranks in zip(snapshots, both, strict=True):
        for rank, record in ranks.items():
            for what, value in (record.values | record.loss_scale).items():
                snapshot.values.setdefault(what, {})[rank] = value
    return snapshots


def _describe(
    runs: StepComparison,
    kind: str,
    changes: dict[str, list[str]],
    saved: Snapshot,
    loaded: Snapshot,
) -> Iterator[str]:
    """The first change of a kind, and its likely cause."""
    what = next(iter(changes))
    ranks, text = runs.merged(changes[what])
    is_lost, cause = what not in loaded.tensors and what not in loaded.values, ""
    if kind.startswith("the optimizer") and (is_lost or _is_zero(loaded, what, ranks)):
        text, cause = (
            f"{kind} is zero after resuming, as for {what.partition(' of ')[2]}",
            _NO_STATE,
        )
    elif what in saved.tensors and not is_lost:
        cause = _origin(runs, saved, what, loaded.tensors[what][1][min(ranks)])
    elif "scale" in kind:
        cause = "save and load the scaler's state_dict() too"
    if not cause and kind == "the parameter":
        cause = "it was not loaded, was loaded under another name, or is of another step"
    yield from map(str.strip, f"on {name_ranks(ranks)}, {text}".splitlines())
    if len(changes) > 1:
        yield f"the same for {len(changes) - 1} more"
    if len(ranks) < len(runs.new):
        yield "the other ranks have theirs"
    yield from filter(None, [cause])


def _is_zero(snapshot: Snapshot, what: str, ranks: set[int]) -> bool:
    if what in snapshot.values:
        return not any(torch.as_tensor(snapshot.values[what].get(rank, 0)).any() for rank in ranks)
    parts = (part for rank in ranks for part in snapshot.tensors[what][1][rank])
    return not any(part["values"].any() for part in parts)


def _origin(
    runs: StepComparison, saved: Snapshot, what: str, parts: list[shards.LocalShard]
) -> str:
    """Of wrong values, if it can be told."""
    shape, ranks = saved.tensors[what]
    whole = shards.assemble([part for rank in ranks for part in rank], shape)
    for part in (part for part in parts if part["bounds"] is not None):
        old, new = shards.take(whole, part["bounds"]), part["values"]
        for dtype in (torch.bfloat16, torch.half) if old.shape == new.shape else ():
            if new.equal(old.to(dtype).to(new.dtype)):
                return f"it was rounded to {str(dtype).removeprefix('torch.')} on the way"
        for title, kept in (each for record in runs.old.values() for each in record.others.items()):
            if any(new.equal(other["values"].to(new.dtype)) for _, other in kept.values()):
                return f"it has the values of {title.rpartition(' #')[0]}, such as an average"
    return ""
