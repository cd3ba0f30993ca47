"""Ranks that hold the same elements are replicas. What do their samples, together, show?"""

from dataclasses import dataclass
from itertools import combinations

from shardcheck.oracle.findings import Evidence, Measure
from shardcheck.oracle.kinds import Fact
from shardcheck.protocol.wording import dimensions_named


@dataclass
class Disagreement:
    """Between the two replicas that are nearest in the mesh."""

    where: str
    example: str
    right: str
    """`sum` or `mean`, if that of all replicas is the reference's value."""

    def lines(self) -> list[str]:
        lines = [f"the replicas disagree {self.where}: {self.example}"]
        if self.right:
            lines.append(f"their {self.right} is right, so nothing has reduced them")
        return lines


def disagreement(measure: Measure, evidence: Evidence) -> Disagreement | None:
    """A replica that has no sample has the reference's values."""
    wanted, allowed = [theirs for *_, theirs in measure.sample], 2 * measure.allowed
    copies = [
        (other.rank, [ours for _, ours, _ in other.sample] or wanted)
        for other in evidence.measures(measure.kind)
        if (other.title, other.part) == (measure.title, measure.part)
        and [theirs for *_, theirs in other.sample] in ([], wanted)
    ]
    places = {rank.rank: rank.facts.get(Fact.PLACE, {}) for rank in evidence.ranks}
    pairs = [
        ([n for n in places[a] if places[a][n] != places[b].get(n)], a, ours, b, theirs)
        for (a, ours), (b, theirs) in combinations(copies if wanted else [], 2)
        if _gap(ours, theirs) > allowed
    ]
    if not pairs:
        return None
    along, a, ours, b, theirs = min(pairs, key=lambda pair: len(pair[0]))
    at = max(range(len(wanted)), key=lambda n: abs(ours[n] - theirs[n]))
    example = (
        f"at {measure.sample[at][0]}, rank {a} has {ours[at]:.7g} and rank {b} has {theirs[at]:.7g}"
    )
    terms: list[list[float]] = []
    for _, values in copies:
        terms += [values] if all(_gap(values, term) > allowed for term in terms) else []
    total = [sum(column) for column in zip(*terms, strict=True)]
    reduced = {"sum": total, "mean": [value / len(terms) for value in total]}
    right = (name for name, values in reduced.items() if _gap(values, wanted) <= allowed)
    where = "within one rank" if a == b else "between ranks"
    where = f"along {dimensions_named(along)}" if along else where
    return Disagreement(where, example, next(right, ""))


def _gap(ours: list[float], theirs: list[float]) -> float:
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
