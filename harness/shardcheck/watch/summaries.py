"""Whether two ranks' summaries of a parameter agree."""

import math

from shardcheck.protocol.scripts import ParameterSummary

LEAST_TOLERANCE = 1e-5
"""A device may add in any order, so replicas that compute the same differ by rounding."""


def varies(entry: ParameterSummary) -> bool:
    total, norm = entry.value
    return not math.isclose(abs(total), norm * math.sqrt(entry.elements), rel_tol=1e-3)


def differ(copies: dict[int, ParameterSummary], field: str) -> str:
    """The first two that do, in words."""
    if field == "gradient" and any(entry.is_partial for entry in copies.values()):
        return ""
    given = [(r, h) for r, h in copies.items() if getattr(h, field) is not None]
    for rank, entry in given[1:]:
        first, ours, theirs = given[0][0], getattr(given[0][1], field), getattr(entry, field)
        if field == "rate":
            if not math.isclose(ours, theirs, rel_tol=1e-6):
                return f"  rank {first} has {ours:.7g}, and rank {rank} has {theirs:.7g}"
        elif max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) > entry.tolerance * ours[1]:
            return (
                f"  on rank {first} its sum is {ours[0]:.7g} and its norm {ours[1]:.7g}; "
                f"on rank {rank}, {theirs[0]:.7g} and {theirs[1]:.7g}"
            )
    return ""
