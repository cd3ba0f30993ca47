"""What a comparison can try, and what it knows so far. All of it is plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardcheck.oracle.findings import Findings
from shardcheck.protocol.compare import Replay
from shardcheck.protocol.scripts import RunConfig, RunScript
from shardcheck.watch.run import ScriptRun

Settings = dict[str, dict[str, Any]]
"""The optimizer's settings for each parameter, by the parameter's name."""


@dataclass
class Replayed:
    """What a reference notes of one of its steps."""

    shares: dict[int, int] = field(default_factory=dict)
    """Each rank's share of the data. Ranks that read the same batches have the same share."""
    has_loader: bool = False
    growth: int = 1
    """How many times as many samples the ranks take in a step as the script does by itself."""
    has_grown: bool = False
    has_shrunk: bool = False
    has_padded: bool = False
    has_ended: bool = False
    """Whether a batch was larger or smaller than the script's own, was padded, or ran out."""
    targets: int = 0
    """The number of targets in the step's cross-entropies."""
    averaged_targets: int = 0
    """The number of those targets by which the loss function itself divides."""
    traced: list[list[float]] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    ranks_settings: Settings = field(default_factory=dict)


@dataclass
class ReferenceRun:
    """The result of a `Replay`. It is false if the run is of no use."""

    run: ScriptRun
    steps: list[Replayed]
    findings: list[Findings] = field(default_factory=list)
    """The ranks', against it. For a run with a jitter, its own, against the run without."""
    trained: dict[int, set[str]] = field(default_factory=dict)
    takes_turns: bool = False

    def __bool__(self) -> bool:
        return bool(self.steps) and self.run.verdict.outcome == "passed"


@dataclass(frozen=True)
class Mean:
    """Measure the ranks against a mean of one-process runs. Each step has its weights."""

    shares: tuple[Replay, ...]
    weights: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Fit:
    """Find how a step of a joined run, or with None of the ranks, weighs the shares."""

    whole: Replay | None
    shares: tuple[Replay, ...]
    step: int


class Weighing(NamedTuple):
    """The result of a `Fit`."""

    weights: list[float]
    """The weights that bring the sum of the shares' gradients nearest to the joined run's."""
    is_exact: bool
    unequal: list[float]
    """The weights of the shares at one module's output, if they are exact and are unequal."""
    interacts: bool
    """Whether a sample's gradient has another direction when it is in the joined batch."""


Trial = Replay | Mean | Fit


class NotTried(Exception):
    """A decision needs the result of this trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial


@dataclass
class Known:
    """The ranks' run, of which `taken` steps were recorded, and the trials' results so far."""

    request: RunScript
    judged: RunConfig
    reference: RunConfig
    ranks: ScriptRun
    taken: int
    results: dict[Trial, Any] = field(default_factory=dict)
    numbers: list[int] = field(default_factory=list)
    """The number in the job of each step that was taken, if later steps are among them."""

    def number_of(self, step: int) -> int:
        return self.numbers[step - 1] if self.numbers else step

    def _result(self, trial: Trial) -> Any:
        if trial not in self.results:
            raise NotTried(trial)
        return self.results[trial]

    def run(self, replay: Replay) -> ReferenceRun:
        return self._result(replay)

    def mean(self, shares: tuple[Replay, ...], weights: list[list[float]]) -> list[Findings]:
        return self._result(Mean(shares, tuple(map(tuple, weights))))

    def fit(self, whole: Replay | None, shares: tuple[Replay, ...], step: int) -> Weighing:
        return self._result(Fit(whole, shares, step))
