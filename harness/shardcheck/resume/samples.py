"""Did the resumed run read what the first run read next?"""

from collections.abc import Sequence
from dataclasses import dataclass

from shardcheck.protocol.resume import BatchDigest
from shardcheck.protocol.wording import name_ranks

Batches = dict[int, BatchDigest]
"""Of one step, by rank."""


@dataclass
class SampleDifference:
    """How the first step that differs does so."""

    equal_steps: int
    fault: str = ""
    note: str = ""


def compare(
    first: Sequence[Batches], start: int, resumed: Sequence[Batches], is_random: bool
) -> SampleDifference:
    """`start` is the step after the save. It `is_random` if the random state was lost."""
    for at, (wanted, got) in enumerate(zip(first[start - 1 :], resumed, strict=False)):
        if len(wanted) != len(got):
            found = _on_other_ranks(first, start + at, got)
        else:
            found = _rank_by_rank(first, start + at, got, is_random)
        if found:
            return SampleDifference(at, *found)
    return SampleDifference(len(resumed))


def _is_same(a: BatchDigest, b: BatchDigest) -> bool:
    return a.digest == b.digest if a.digest or b.digest else a.indices == b.indices


def _rank_by_rank(
    first: Sequence[Batches], step: int, got: Batches, is_random: bool
) -> tuple[str, str] | None:
    wanted = first[step - 1]
    ranks = [rank for rank in got if not _is_same(got[rank], wanted.get(rank, got[rank]))]
    if not ranks:
        return None
    ours, theirs, who = got[ranks[0]], wanted[ranks[0]], f"on {name_ranks(ranks)}"

    def repeats(other: BatchDigest) -> bool:
        return _is_same(ours, other) or theirs.opening != ours.opening == other.opening

    is_repeated = any(repeats(each.get(ranks[0], BatchDigest())) for each in first)
    if ours.indices and ours.indices == theirs.indices and not is_repeated:
        text = f"step {step} reads the same samples with other values"
        return ("", text) if is_random else (f"{who}, {text}", "")
    for number, batches in _nearest_first(first, step):
        other = batches.get(ranks[0], BatchDigest())
        if repeats(other) or (
            not is_repeated and len(ours.indices) > 1 and ours.indices == other.indices
        ):
            cause = _cause(number, step, other, theirs)
            return f"{who}, step {step} reads the batch of step {number}\n  {cause}", ""
    if is_random and ours.is_drawn and ours.place == theirs.place:
        return "", f"step {step} draws other samples"
    cause = "the place in the data, or the order of this epoch, was not restored"
    if ours.place != theirs.place:
        cause = f"it is batch {ours.place} of its loader, and was batch {theirs.place}"
    return f"{who}, step {step} reads other samples than it did\n  {cause}", ""


def _nearest_first(first: Sequence[Batches], step: int) -> list[tuple[int, Batches]]:
    others = [entry for entry in enumerate(first, 1) if entry[0] != step]
    return sorted(others, key=lambda entry: (entry[0] != 1, abs(entry[0] - step)))


def _cause(number: int, step: int, ours: BatchDigest, theirs: BatchDigest) -> str:
    """`ours` is the batch that it read, as the first run had it."""
    if number > step:
        return "the resumed run skips too much of the data"
    if theirs.is_drawn and ours.place == theirs.place:
        return "the generator is seeded as at the start; restore the random state, or seed by step"
    if ours.place and ours.place == theirs.place:
        return "an earlier epoch runs again, or set_epoch does not get the restored epoch"
    if number == 1:
        return "the data starts again from its beginning"
    return "the resumed run starts too early in the data, and trains on those samples twice"


def _on_other_ranks(first: Sequence[Batches], step: int, got: Batches) -> tuple[str, str] | None:
    """By the samples of the whole step. Padding may change their values, and not their indices."""

    def samples(batches: Batches, field: str) -> set[int]:
        return {sample for batch in batches.values() for sample in getattr(batch, field)}

    fields = [field for field in ("rows", "indices") if samples(got, field)]
    for field in fields:
        ours, theirs = samples(got, field), samples(first[step - 1], field)
        if ours == theirs:
            return None
        if theirs and (ours < theirs or theirs < ours):
            return "", f"a step now has {len(ours)} samples, and had {len(theirs)}"
        for number, batches in _nearest_first(first, step):
            if (theirs := samples(batches, field)) and (ours <= theirs or theirs <= ours):
                return f"step {step} reads the samples of step {number}", ""
    if not fields:
        return None
    if all(batch.is_drawn for batch in got.values()):
        return "", f"step {step} draws other samples"
    return f"step {step} reads other samples than it did, counting all ranks'", ""
