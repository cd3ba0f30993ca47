"""Did the resumed run read what the first run read next?"""

import operator
from collections.abc import Sequence
from dataclasses import replace

from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.protocol.resume import BatchDigest
from shardcheck.protocol.wording import name_ranks

Batches = dict[int, BatchDigest]
"""The batches of one step, by rank."""
_IN_A_ROW = 3
"""If so many batches come in the same order twice, that is no accident."""


def compare(
    first: Sequence[Batches], start: int, resumed: Sequence[Batches], is_random: bool
) -> tuple[int, Difference | None]:
    """The number of steps that read the same, and how the next one differs.

    `start` is the step after the save. It `is_random` if the random state was lost.
    """
    if len(usual := first[start - 1]) == len(resumed[0]):
        first, resumed = ([_without_a_warm_up(run[0], usual), *run[1:]] for run in (first, resumed))
    for at, (wanted, got) in enumerate(zip(first[start - 1 :], resumed, strict=False)):
        if len(wanted) != len(got):
            found = _on_other_ranks(first, start + at, got)
        else:
            found = _rank_by_rank(first, start + at, got, is_random)
        if found:
            return at, found
    return len(resumed), None


def _without_a_warm_up(step: Batches, usual: Batches) -> Batches:
    """A run may begin with a mock batch. If that leaves a gradient, the step's results show it."""
    lengths = {rank: len(batch.digests) for rank, batch in usual.items()}
    return {r: replace(b, digests=b.digests[-lengths.get(r, 0) :]) for r, b in step.items()}


def _is_same(a: BatchDigest, b: BatchDigest) -> bool:
    return a.digests == b.digests if a.digests or b.digests else a.indices == b.indices


def _note(text: str) -> Difference:
    return Difference(Kind.OTHER_SAMPLES, text, is_fault=False)


def _rank_by_rank(
    first: Sequence[Batches], step: int, got: Batches, is_random: bool
) -> Difference | None:
    wanted = first[step - 1]
    ranks = [rank for rank in got if not _is_same(got[rank], wanted.get(rank, got[rank]))]
    if not ranks:
        return None
    ours, theirs, who = got[ranks[0]], wanted[ranks[0]], f"on {name_ranks(ranks)}"

    def repeats(other: BatchDigest) -> bool:
        """What follows the first input may be drawn during the step."""
        return _is_same(ours, other) or theirs.digests[:1] != ours.digests[:1] == other.digests[:1]

    is_repeated = any(repeats(each.get(ranks[0], BatchDigest())) for each in first)
    # A run that is seeded again draws the first step's noise or times, whatever samples it reads.
    is_exact = any(_is_same(ours, each.get(ranks[0], BatchDigest())) for each in first)
    if (
        ours.indices
        and ours.indices == theirs.indices
        and not (is_exact if is_random else is_repeated)
    ):
        text = f"step {step} reads the same samples with other values"
        return _note(text) if is_random else Difference(Kind.OTHER_VALUES, f"{who}, {text}")
    for number, batches in _nearest_first(first, step):
        other = batches.get(ranks[0], BatchDigest())
        if repeats(other) or (
            not is_repeated and len(ours.indices) > 1 and ours.indices == other.indices
        ):
            text = f"{who}, step {step} reads the batch of step {number}"
            return Difference(_kind_of_repeat(number, step, other, theirs), text)
    if is_random and ours.is_drawn and ours.place == theirs.place:
        return _note(f"step {step} draws other samples")
    text = f"{who}, step {step} reads other samples than it did"
    if ours.place != theirs.place:
        text += f": it is batch {ours.place} of its loader, and was batch {theirs.place}"
    return Difference(Kind.OTHER_SAMPLES, text)


def _nearest_first(first: Sequence[Batches], step: int) -> list[tuple[int, Batches]]:
    others = [entry for entry in enumerate(first, 1) if entry[0] != step]
    return sorted(others, key=lambda entry: (entry[0] != 1, abs(entry[0] - step)))


def _kind_of_repeat(number: int, step: int, ours: BatchDigest, theirs: BatchDigest) -> Kind:
    """`ours` is the batch that it read, as the first run had it."""
    if number > step:
        return Kind.DATA_SKIPPED
    if theirs.is_drawn and ours.place == theirs.place:
        return Kind.SEEDED_AGAIN
    if ours.place and ours.place == theirs.place:
        return Kind.EPOCH_REPEATED
    return Kind.DATA_RESTARTS if number == 1 else Kind.DATA_REPEATED


def _on_other_ranks(first: Sequence[Batches], step: int, got: Batches) -> Difference | None:
    """Compares the samples of a whole step, on another number of ranks.

    Padding may change their values, and not their indices.
    """

    def samples(batches: Batches, field: str) -> set[int]:
        return {sample for batch in batches.values() for sample in getattr(batch, field)}

    fields = [field for field in ("rows", "indices") if samples(got, field)]
    for field in fields:
        ours, theirs = samples(got, field), samples(first[step - 1], field)
        if ours == theirs:
            return None
        if theirs and (ours < theirs or theirs < ours):
            return _note(f"a step now has {len(ours)} samples, and had {len(theirs)}")
        for number, batches in _nearest_first(first, step):
            if (theirs := samples(batches, field)) and (ours <= theirs or theirs <= ours):
                text = f"step {step} reads the samples of step {number}"
                return Difference(Kind.OTHER_SAMPLES, text)
    if not fields:
        return None
    if all(batch.is_drawn for batch in got.values()):
        return _note(f"step {step} draws other samples")
    text = f"step {step} reads other samples than it did, counting all ranks'"
    return Difference(Kind.OTHER_SAMPLES, text)


def compare_to_the_end(first: list[int], start: int, resumed: list[int]) -> Difference | None:
    """Finds a later step that reads another step's batch, by the checksums of each step's indices.

    A new order is no fault, as it may be random.
    """
    if resumed[1:2] != first[start : start + 1]:  # As when it resumes on a slice of its dataset.
        return None
    stretches = {tuple(first[at : at + _IN_A_ROW]): at + 1 for at in reversed(range(len(first)))}
    for step, at in zip(
        range(start, len(first) - _IN_A_ROW + 2), range(len(resumed)), strict=False
    ):
        got, wanted = resumed[at : at + _IN_A_ROW], first[step - 1 : step - 1 + _IN_A_ROW]
        is_other = len({*got} - {0}) == _IN_A_ROW and all(map(operator.ne, got, wanted))
        if is_other and (number := stretches.get(tuple(got))):
            text = f"step {step:,} reads the batch that step {number:,} read in the first run"
            return Difference(Kind.DATA_REPEATED if number < step else Kind.DATA_SKIPPED, text)
    return None
