"""Takes a record of this rank to the oracle, and raises its verdict on every rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from shardcheck.oracle import measures, tolerance
from shardcheck.oracle.differences import first_difference
from shardcheck.oracle.findings import Difference, Evidence, Findings, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.record import Record, Reference
from shardcheck.parity.exchange import raise_if
from shardcheck.protocol.channel import decode, encode
from shardcheck.world import World


@dataclass
class Comparison:
    """Compares a step, or one moment in it. Every rank must make the same calls."""

    world: World
    when: str
    reference: Reference
    record: Record
    facts: Callable[[], dict[Fact, Any]]
    rerun: list[Measure] = field(default_factory=list)
    native: Record = field(default_factory=Record)
    """The rerun's pass, whose activations are measured only where that is needed."""
    try_microbatches: Callable[[Measure], list[list[float]]] = lambda measure: []

    def __post_init__(self) -> None:
        self.own = measures.findings_of(
            self.reference, self.record, self.world.rank, self.world.size, 1
        )
        tolerance.allow_for_noise(self.own.measures, self.rerun)
        for measure in self.own.measures:
            if measure.kind != Kind.LOSS or not self.own.loss_factors:  # Or it is only a term.
                tolerance.current().note(measure)
            measure.allowed *= tolerance.current().factor

    def activations(self, modules: list[str] | None = None) -> list[Measure]:
        found = list(measures.activations(self.reference, self.record, self.world.rank, modules))
        suspects = {measure.module for measure in found if measure.is_wrong}
        tolerance.allow_for_noise(
            found, measures.activations(self.reference, self.native, 0, suspects)
        )
        for measure in found:
            measure.allowed *= tolerance.current().factor
        return found

    def verdict(self) -> Difference | None:
        """What is right cannot change it, and so does not travel."""
        every = [*self.own.measures, *self.activations(self.own.whole)]
        self.evidence = self._gather([m for m in every if m.is_wrong or m.kind == Kind.LOSS], {})
        return first_difference(self.evidence)

    def require(self) -> None:
        __tracebackhide__ = True
        if self.verdict():
            self.fail()

    def full_evidence(self) -> Evidence:
        facts = measures.facts_of(self.record) | self.facts()
        return self._gather([*self.own.measures, *self.activations()], facts)

    def fail(self) -> None:
        __tracebackhide__ = True
        evidence = self.full_evidence()
        raise_if(first_difference(evidence), self.when, evidence)

    def _gather(self, found: list[Measure], facts: dict[Fact, Any]) -> Evidence:
        own = encode(replace(self.own, measures=found, facts=self.own.facts | facts))
        ranks: list[Findings] = list(map(decode, self.world.exchange(own)))
        return Evidence(ranks, self.try_microbatches)
