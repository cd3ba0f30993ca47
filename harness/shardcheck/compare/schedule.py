"""Compares the learning rate over the whole job with one process's, which takes other steps."""

import math
import statistics

from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind

_POINTS, _MOST_APART = 100, 0.15
"""Two schedules differ if, on average over the job, they are this share of their peaks apart."""


def other_schedule(ranks: list[float], alone: list[float]) -> Difference | None:
    """Returns a difference if two lists of learning rates, one for each step, are two schedules.

    They are the same if they agree step by step, or by the share of the job that is done.
    """
    if not (any(ranks) and any(alone)):
        return None
    factor = next((a / b for a, b in zip(ranks, alone, strict=False) if a and b), 1.0)
    pairs = zip(ranks, alone, strict=False)
    is_in_step = all(math.isclose(a, b * factor, rel_tol=1e-4) for a, b in pairs)
    if is_in_step and (len(alone) <= len(ranks) or not _ends_with_the_job(alone)):
        return None
    curves = _over_the_job(ranks), _over_the_job(alone)
    gaps = [abs(a - b) for a, b in zip(*curves, strict=True)]
    if statistics.fmean(gaps) < _MOST_APART:
        return None
    at = gaps.index(max(gaps))
    text = (
        f"the learning rate does not follow one process's schedule: {at}% into the job, at step "
        f"{at * len(ranks) // _POINTS + 1:,} of {len(ranks):,}, the ranks' is at "
        f"{curves[0][at]:.0%} of its peak, and one process's is at {curves[1][at]:.0%}"
    )
    return Difference(Kind.OTHER_SCHEDULE, text)


def _ends_with_the_job(alone: list[float]) -> bool:
    """Whether it is made to reach zero just at one process's end, which the ranks never get to."""
    peak = max(alone)
    return alone[-1] < peak / 50 and alone[len(alone) * 3 // 4] > peak / 20


def _over_the_job(rates: list[float]) -> list[float]:
    peak = max(rates)
    return [rates[at * len(rates) // _POINTS] / peak for at in range(_POINTS)]
