"""Was what training updates beside the model restored, and does it go on as it did?"""

from collections.abc import Iterator
from itertools import pairwise

from shardcheck.protocol.wording import name_ranks
from shardcheck.resume.comparison import Ranks, StepComparison, are_equal
from shardcheck.resume.record import Tensors


def compare(runs: StepComparison) -> None:
    for title in _updated(runs):
        kind = _kind(title)
        runs.found.compared.append(kind.removeprefix("the "))
        if change := _change(runs, title, runs.old, runs.new):
            advice = f"training updates {kind}, so it must be saved and loaded too"
            runs.found.faults.append(f"{change}\n  {advice}")


def fault_after(runs: StepComparison, steps: int) -> str:
    """If the model has taken the same steps to the last bit, so must they have."""
    if runs.is_resized or steps == len(runs.steps):
        return ""
    taken = runs.steps[:steps]
    if all(are_equal(old[r].updated, new[r].updated) for old, new in taken for r in new):
        for title in _updated(runs):
            if change := _change(runs, title, *runs.steps[steps]):
                cause = "it was restored, but not what its update depends on, such as a counter"
                return f"after step {runs.first.start + steps - 1}, {change}\n  {cause}"
    return ""


def _kind(title: str) -> str:
    return title.rpartition(" #")[0]


def _updated(runs: StepComparison) -> Iterator[str]:
    """A module counts once training has changed it, and a bare copy if every step does."""
    holders = {title: rank for rank, record in runs.old.items() for title in record.others}
    for title, rank in holders.items():
        records = [ranks[rank] for ranks in runs.first.records]
        if title.startswith("the module"):
            is_updated = any(title in record.updated_others for record in records)
        else:
            seen = [record.others.get(title, {}) for record in records]
            is_updated = len(seen) > 1 and not any(are_equal(*pair) for pair in pairwise(seen))
        if is_updated:
            yield title


def _change(runs: StepComparison, title: str, old: Ranks, new: Ranks) -> str:
    """Of those of its kind in the resumed run, the nearest counts."""
    kind, wanted = _kind(title), _named(title, old)
    titles = sorted({t for record in new.values() for t in record.others if _kind(t) == kind})
    names = [own.keys() for own in wanted.values() if own]
    namesakes = (_named(each, new) for each in titles)
    found = [
        list(_changes(runs, wanted, each))
        for each in namesakes
        if any(own.keys() in names for own in each.values())
    ]
    if not found:
        return f"{kind} is not there after resuming" if kind.startswith("the module") else ""
    first, *rest = min(found, key=len) or [""]
    return f"{first}\n  the same for {len(rest)} more" if rest else first


def _named(title: str, ranks: Ranks) -> dict[int, Tensors]:
    return {
        rank: {f"{name} in {_kind(title)}": t for name, t in record.others.get(title, {}).items()}
        for rank, record in ranks.items()
    }


def _changes(
    runs: StepComparison, old: dict[int, Tensors], new: dict[int, Tensors]
) -> Iterator[str]:
    saved, loaded = runs.snapshots(old, new)
    for what in saved.tensors:
        if texts := [each.text for each in loaded.changes_of(what, saved)]:
            ranks, text = runs.merged(texts)
            yield f"on {name_ranks(ranks)}, {text}"
