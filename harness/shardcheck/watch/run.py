"""How one run of a script went, by the checks that need no reference."""

from collections import Counter
from dataclasses import dataclass, field, replace

from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.outcome import Outcome, Status, cannot_tell
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import Heading
from shardcheck.protocol.whole_job import Reached
from shardcheck.protocol.wording import count
from shardcheck.verdict.judge import Cause, Verdict
from shardcheck.watch.cross_rank import CrossRankChecks


@dataclass
class ScriptRun:
    """What the launcher has heard from its ranks."""

    backend: BackendInfo
    size: int
    invariants: CrossRankChecks
    verdict: Verdict = field(default_factory=lambda: Verdict("passed"))
    """The verdict on crashes and collectives."""
    notes: dict[Heading, list[str]] = field(default_factory=dict)
    collectives: int = 0
    means_to_train: bool = False
    """Whether a rank that took no step had an optimizer or a gradient."""
    kept_to_host: bool = False
    in_doubt: set[int] = field(default_factory=set)
    """The ranks whose errors may come from what stands in for CUDA."""
    seconds: float = 0.0
    reached: Reached = field(default_factory=Reached)
    """How far the ranks have come, all together."""
    seconds_of_a_step: float = 0.0
    """The time of the quickest step that ran in full."""
    output: str = ""
    """The output of one rank, unless it was shown as it came."""

    def under(self, heading: Heading) -> list[str]:
        found = self.invariants.warnings() if heading == Heading.WARNING else []
        return [*self.notes.get(heading, ()), *found]

    def last_output(self) -> str:
        lines = [f"\n  {line[-300:]}" for line in self.output.strip().splitlines()[-5:]]
        return "".join(["\nits last output:", *lines]) if lines else ""

    def take(self, reached: Reached) -> None:
        """Some ranks may evaluate or save alone."""
        old = self.reached
        events = Counter(old.events) | Counter(reached.events)
        self.reached = replace(
            reached if reached.step >= old.step else old,
            events=dict(events),
            rates=old.rates or reached.rates,
            samples=old.samples or reached.samples,
            unchecked=old.unchecked or reached.unchecked,
            first_skipped=old.first_skipped or reached.first_skipped,
            odd_step=old.odd_step or reached.odd_step,
            has_stopped=old.has_stopped or reached.has_stopped,
            is_over_budget=old.is_over_budget or reached.is_over_budget,
        )

    def allow_unmatched_collectives(self) -> None:
        """Excuses a rank that was left waiting, in a run that we stopped rank by rank."""
        if self.verdict.kind == Cause.MISSING_PARTNER:
            self.verdict = Verdict("passed")

    @property
    def fault(self) -> str:
        """A step's fault comes first, as it may be the cause of a later crash."""
        failure = self.verdict.text if self.verdict.outcome == "failed" else ""
        return "\nand then: ".join(filter(None, [self.invariants.fault, failure]))

    def ending(self) -> Outcome | None:
        """A command's outcome, unless the run came to its end with no fault."""
        if self.fault:
            found = [*filter(None, [self.invariants.kind, self.verdict.kind])]
            return Outcome(Status.FAILED, self.fault, found)  # type: ignore[arg-type]
        if self.verdict.outcome != "passed":
            return Outcome(Status.NOT_CHECKED, self.verdict.message + self.last_output())
        return None

    def outcome(self) -> Outcome:
        """Returns the outcome that `watch` reports."""
        outcome = self.ending() or self._conclusion()
        return outcome.add(Heading.WARNING, *self.under(Heading.WARNING))

    def _conclusion(self) -> Outcome:
        done = (
            f"{count(self.invariants.steps, 'optimizer step')} and "
            f"{count(self.collectives, 'collective')} on {count(self.size, 'rank')} of "
            f"{self.backend.name}"
        )
        is_idle = self.size > 1 and not self.collectives
        if not self.invariants.steps and (self.means_to_train or is_idle):
            return cannot_tell(Kind.NOTHING_CHECKED, f"the script ran to its end, with {done}")
        outcome = Outcome(Status.PASSED, done).add(Heading.CHANGED, *self.under(Heading.CHANGED))
        gaps = *self.under(Heading.NOT_CHECKED), *self.invariants.gaps()
        return outcome.add(Heading.NOT_CHECKED, *gaps)
