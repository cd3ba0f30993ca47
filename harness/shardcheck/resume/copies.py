"""Was what training updates beside the model restored, and does it go on as it did?"""

from collections.abc import Iterator
from itertools import pairwise

from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.resume.comparison import Ranks, StepComparison
from shardcheck.resume.record import Holder, Tensors


def compare(runs: StepComparison) -> None:
    for holder in _updated(runs):
        runs.found.compared.append(f"module {holder.module}" if holder.module else str(holder))
        if change := _change(runs, holder, runs.old, runs.new):
            runs.found.faults.append(Difference(Kind.LOST_COPY, change))


def after(runs: StepComparison, steps: int) -> Difference | None:
    """Finds a copy of the weights that drifts, though the model's steps were exactly the same."""
    for at, (old, new) in enumerate([] if runs.is_resized else runs.steps[:-1][:steps]):
        pairs = ((old[r].gradients.get(n, p), p) for r in new for n, p in new[r].gradients.items())
        if not all(b["values"] is None or b["values"].equal(a["values"]) for [a], [b] in pairs):
            break
        for holder in _updated(runs):
            if change := _change(runs, holder, *runs.steps[at + 1]):
                text = f"after step {runs.first.start + at}, {change}"
                return Difference(Kind.COPY_DRIFTS, text)
    return None


def _updated(runs: StepComparison) -> Iterator[Holder]:
    """A module counts once training has changed it, and a bare copy if every step does."""
    ranks_of = {holder: rank for rank, record in runs.old.items() for holder in record.copies}
    for holder, rank in ranks_of.items():
        records = [ranks[rank] for ranks in runs.first.records]
        if holder.module:
            is_updated = any(holder in record.changed_copies for record in records)
        else:
            seen = [record.copies.get(holder, {}) for record in records]
            is_updated = len(seen) > 1 and not any(_are_equal(*pair) for pair in pairwise(seen))
        if is_updated:
            yield holder


def _are_equal(a: Tensors, b: Tensors) -> bool:
    return a.keys() == b.keys() and all(a[n][1]["values"].equal(b[n][1]["values"]) for n in a)


def _change(runs: StepComparison, holder: Holder, old: Ranks, new: Ranks) -> str:
    """Says how a copy of the weights has changed, by the nearest of its kind in the resumed run."""
    wanted = {rank: record.copies.get(holder, {}) for rank, record in old.items()}
    if not (names := [own.keys() for own in wanted.values() if own]):
        return ""  # This step trains it, and so has compared it as a model.
    alike = {h for record in new.values() for h in record.copies if h.module == holder.module}
    # A copy that was made before DDP's broadcast differs by rank, and only the first is saved.
    firsts = [dict.fromkeys(wanted, wanted[0])] if _is_whole(wanted) else []
    found = [
        list(_changes(runs, saved, each))
        for saved in (wanted, *firsts)
        for each in ({r: own.copies.get(h, {}) for r, own in new.items()} for h in sorted(alike))
        if any(own.keys() in names for own in each.values())
    ]
    if not found:
        return f"{holder} is not there after resuming" if holder.module else ""
    first, *rest = min(found, key=len) or [""]
    return f"{first}\n  the same for {len(rest)} more" if rest else first


def _is_whole(ranks: dict[int, Tensors]) -> bool:
    """Whether every rank has all of a copy, and not a shard of it."""
    tensors = (each for own in ranks.values() for each in own.values())
    has_all_names = len({frozenset(own) for own in ranks.values()}) == 1
    return has_all_names and all(part["values"].shape == shape for shape, part in tensors)


def _changes(
    runs: StepComparison, old: dict[int, Tensors], new: dict[int, Tensors]
) -> Iterator[str]:
    saved, loaded = runs.snapshots(old, new)
    for key in saved.tensors:
        if changes := list(loaded.changes_of(key, saved)):
            yield runs.on_its_ranks(changes)[1]
