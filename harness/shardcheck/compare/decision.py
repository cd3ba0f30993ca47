"""Decides a comparison, from what is known so far. It starts no process, and reads no tensor.

Asking `known` for a result that it lacks ends the decision, and that trial is the next one.
"""

import math
import statistics
from dataclasses import dataclass, replace
from functools import partial

from shardcheck.compare import settings
from shardcheck.compare.trials import Known, NotTried, ReferenceRun, Trial
from shardcheck.oracle.differences import NOISY, common_ratio
from shardcheck.oracle.findings import Difference, Findings, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.outcome import Outcome, Status, cannot_tell
from shardcheck.oracle.rules import report
from shardcheck.oracle.steps import Steps
from shardcheck.oracle.tolerance import are_unequal, rounding
from shardcheck.protocol.compare import Replay
from shardcheck.protocol.messages import Choice
from shardcheck.protocol.scripts import Heading
from shardcheck.protocol.wording import count, first_line


class Agreement(Choice):
    """Every way to a pass. Each is a row of the table in docs/scripts.md."""

    JOINED = "one process on their batches joined"
    IN_TURN = "one process on their batches, one after another"
    INTERACTS_IN_A_MODULE = "only the mean, and a module mixes the samples of a batch"
    INTERACTS_IN_THE_LOSS = "only the mean, and the loss mixes the samples of a batch"
    SUMMED = "only the mean, and the loss grows with the size of a batch"
    NO_JOINED_STEP = "the mean, and a joined step cannot run"


_VOID = (Kind.NEVER_INITIALISED, Kind.NOT_FINITE, Kind.STALE_OPTIMIZER)
"""The faults after which nothing of the ranks' first step is worth comparing."""
_OF_THE_BATCH = (
    Kind.INPUT,
    Kind.BATCH_SIZE,
    Kind.SHARE_OF_SAMPLES,
    Kind.LOST_MASK,
    Kind.OTHER_DRAWS,
)
_OF_THE_STEP = (Kind.ACTIVATION, Kind.GRADIENT, Kind.SLOPE, Kind.CLIPPING_NORM, *_OF_THE_BATCH)
"""The differences from the joined step that the mean of one-process runs might not have."""
_MEAN_NOTE = (
    "so the step is the mean of each rank's own, and not one process's on all their samples"
)


def decide(known: Known) -> Trial | Outcome:
    try:
        outcome = _without_a_reference(known) or _against_the_reference(known, Replay())
    except NotTried as missing:
        return missing.trial
    ranks = known.ranks
    if outcome.status == Status.PASSED:
        ignored = (f"{check}, because of --ignore" for check in known.request.ignored)
        outcome.add(Heading.NOT_COMPARED, *ranks.under(Heading.NOT_CHECKED), *ignored)
        outcome.add(Heading.CHANGED, *ranks.under(Heading.CHANGED))
    return outcome.add(Heading.WARNING, *ranks.under(Heading.WARNING))


def _without_a_reference(known: Known) -> Outcome | None:
    run, judged, reference = known.ranks, known.judged, known.reference
    is_void = run.invariants.kind in _VOID and run.invariants.fault_step == 1
    if run.verdict.outcome == "skipped" or not known.taken or is_void:
        text = f"the script never steps: it updates no parameter{run.last_output()}"
        return run.ending() or cannot_tell(Kind.NEVER_STEPS, text)
    if run.kept_to_host and reference.backend.device_type == "cpu":
        judged = replace(judged, backend=reference.backend)
    if judged == reference:
        why = "the reference is this very run"
    elif not run.collectives and replace(judged, size=0) == replace(reference, size=0):
        why = "the ranks never communicate, so each is the reference again"
    else:
        return None
    text = f"{why}, on {reference.backend.name}, so the two could not have differed"
    return run.ending() or cannot_tell(Kind.SAME_RUN, text)


@dataclass
class _Judged:
    """The ranks' steps against a reference, of which `replay` is the run that measures rounding."""

    steps: Steps
    replay: Replay

    def with_noise(self, known: Known) -> "_Judged":
        steps = self.steps
        while jitter := steps.next_jitter():
            rerun = known.run(replace(self.replay, jitter=jitter))
            steps = steps.with_rerun(rerun.findings, rerun.run.verdict.message)
        return _Judged(steps, self.replay)


def _judged(known: Known, replay: Replay, findings: list[Findings] | None = None) -> _Judged:
    reference = known.run(replay)
    chosen = {} if known.numbers else settings.chosen(reference.steps)

    def is_forgiven(measure: Measure) -> bool:
        """Whether a difference is no fault.

        By a later step, the ranks' optimizer has taken steps that the reference's has not.
        """
        is_optimizers = bool(known.numbers) and measure.kind in (Kind.SETTING, Kind.UPDATE)
        return is_optimizers or (measure.name, measure.key) in chosen

    def forgiven(found: Findings) -> Findings:
        own = (replace(m, error=0.0) if is_forgiven(m) else m for m in found.measures)
        return replace(found, measures=list(own))

    findings = reference.findings if findings is None else findings
    return _Judged(Steps(list(map(forgiven, findings)), reference.trained), replay)


def _against_the_reference(known: Known, plain: Replay) -> Outcome:
    is_one_process = known.reference.size == 1
    first = known.run(plain)
    if is_one_process and not (first or first.takes_turns):  # It may have ended before a step.
        first = known.run(replace(plain, share=0))
    joined = replace(plain, in_turn=True) if first.takes_turns else plain
    if not known.run(joined):
        if is_one_process and known.run(replace(plain, share=0)):
            return _against_the_mean(known, plain, None)
        if plain.devices or known.judged.size <= known.reference.size:
            # One rank's batch asks the least of the script, so its failure is the one to explain.
            plainest = replace(plain, devices=0, share=0 if is_one_process else None)
            return _no_reference(known, known.run(plainest))
        return _against_the_reference(known, Replay(devices=known.judged.size))
    whole = _judged(known, joined)
    found, has_loader = whole.steps.difference, known.run(joined).steps[0].has_loader
    is_unseen = found and found.kind == Kind.INPUT and not (found.is_fault or has_loader)
    if is_unseen or whole.steps.kind == Kind.BATCH_SIZE:
        whole = _at_the_models_entry(known, joined) or whole
        joined = whole.replay
    if not (whole.steps.is_gross or whole.steps.wrong_module()):
        whole = whole.with_noise(known)
    is_split = is_one_process and not joined.in_turn and len(_shares(known, joined)) > 1
    if is_split and whole.steps.kind in _OF_THE_STEP:
        return _against_the_mean(known, plain, whole)
    return _verdict(known, whole, Agreement.IN_TURN if joined.in_turn else Agreement.JOINED)


def _at_the_models_entry(known: Known, replay: Replay) -> _Judged | None:
    """Tries a reference that is given the ranks' data where that enters the model.

    Targets may not pass there, so only a pass counts.
    """
    entered = replace(replay, at_entry=True)
    entered = replace(entered, in_turn=True) if known.run(entered).takes_turns else entered
    if not known.run(entered) or (judged := _judged(known, entered)).steps.kind in _OF_THE_BATCH:
        return None
    judged = judged if judged.steps.is_gross else judged.with_noise(known)
    return None if judged.steps.difference else judged


def _shares(known: Known, replay: Replay) -> tuple[Replay, ...]:
    """A one-process run for each share of the data."""
    number = len({*known.run(replay).steps[0].shares.values()})
    return tuple(Replay(share, devices=replay.devices) for share in range(number))


def _against_the_mean(known: Known, plain: Replay, whole: _Judged | None) -> Outcome:
    shares = _shares(known, whole.replay if whole else replace(plain, share=0))
    for share in shares:
        if not (alone := known.run(share)):
            if not whole:
                return _no_reference(known, alone)
            why = first_line(alone.run.verdict.message) or "it never steps there"
            note = f"the mean was not tried, as one rank's batch did not run by itself: {why}"
            return _verdict(known, whole).add(Heading.NOTE, note)
    if not whole or whole.steps.kind in _OF_THE_BATCH:
        return _without_a_joined_step(known, plain, shares, whole)
    joined = known.run(whole.replay).steps[-1]
    if joined.has_padded and whole.steps.wrong_module(must_hold_samples=True):
        return _without_a_joined_step(known, plain, shares, whole)

    step, even = whole.steps.failed_at, [1 / len(shares)] * len(shares)
    fit = known.fit(whole.replay, shares, step)
    # A loss that is divided by the size of the whole batch is summed over the ranks.
    is_summed = sum(fit.weights) > math.sqrt(len(shares)) and not joined.has_grown
    mean = _mean(known, shares, [[1.0] * len(shares) if is_summed else even] * known.taken)
    mean = mean if mean.steps.is_gross else mean.with_noise(known)
    averaged = _by_targets(known, shares, only_averaged=True)
    uneven = [weights for weights in averaged if are_unequal(weights, "float32")]
    if module := whole.steps.wrong_module(must_hold_samples=True):
        if uneven and not mean.steps.difference:
            return _unequal_means(known, averaged.index(uneven[0]) + 1, uneven[0])
        if mean.steps.difference:  # A loss may be divided by the targets of all ranks.
            weighed = _mean(known, shares, _by_targets(known, shares, only_averaged=False))
            mean = mean if weighed.steps.difference else weighed
        if not mean.steps.difference:
            note = f"the samples of a batch interact in {module}, {_MEAN_NOTE}"
            return _verdict(known, mean, Agreement.INTERACTS_IN_A_MODULE, note)
    if mean.steps.difference:
        return _plainer_failure(known, whole, mean, module)

    # The ranks equal the mean. That is a pass only if it is shown why the joined step does not.
    is_uneven = fit.is_exact and are_unequal(fit.weights, whole.steps.dtype)
    if weights := fit.weights if is_uneven else fit.unequal or (uneven and uneven[0]):
        whole = whole.with_noise(known)
        return (
            _unequal_means(known, step, weights)
            if whole.steps.difference
            else _verdict(known, whole)
        )
    if fit.interacts:
        note = f"the samples of a batch interact in the loss, {_MEAN_NOTE}"
        return _verdict(known, mean, Agreement.INTERACTS_IN_THE_LOSS, note)
    if fit.is_exact and not _is_one(sum(fit.weights), whole.steps.dtype):
        note = f"the loss grows with the size of a batch, {_MEAN_NOTE}"
        return _verdict(known, mean, Agreement.SUMMED, note)
    if not (whole := whole.with_noise(known)).steps.difference:
        return _verdict(known, whole)
    text = (
        "the ranks' step is the mean of one-process runs on each rank's batch, but is not one "
        f"process's on all their samples, and nothing shows why: step {step}: "
    )
    text += first_line(whole.steps.difference.text)
    return known.ranks.ending() or cannot_tell(Kind.UNEXPLAINED_MEAN, text)


def _plainer_failure(known: Known, whole: _Judged, mean: _Judged, module: str) -> Outcome:
    """The ranks equal neither, unless rounding explains it. One of the two shows the cause best."""
    if not whole.steps.wrong_module():
        return _verdict(known, whole)
    whole = whole.with_noise(known)
    is_plainer = mean.steps.wrong_module() and not whole.steps.unrepeatable
    if is_plainer or not whole.steps.difference:
        return _verdict(known, whole)
    if not module and not mean.with_noise(known).steps.difference:
        return _verdict(known, whole)  # Nothing has shown that the mean is a fair reference.
    note = f"the samples of a batch interact in {module}, {_MEAN_NOTE}"
    return _verdict(known, mean, Agreement.INTERACTS_IN_A_MODULE, note)


def _without_a_joined_step(
    known: Known, plain: Replay, shares: tuple[Replay, ...], whole: _Judged | None
) -> Outcome:
    """The numbers of targets in the loss then say how a joined step would weigh the ranks."""
    weights = _by_targets(known, shares, only_averaged=False)
    mean, even = _mean(known, shares, weights), [[1 / len(shares)] * len(shares)] * len(weights)
    steps = mean.steps if mean.steps.is_gross else mean.with_noise(known).steps
    if steps.difference and weights != even and not _mean(known, shares, even).steps.difference:
        return _unequal_means(known, steps.failed_at, weights[steps.failed_at - 1])
    if whole and steps.kind in _OF_THE_BATCH:
        return _verdict(known, whole)
    if steps.kind == Kind.GRADIENT and not known.ranks.fault:
        fit = known.fit(None, shares, steps.failed_at)
        if fit.is_exact and _is_one(sum(fit.weights), steps.dtype):
            unknown = "no joined step can show whether those are right"
            text = f"the ranks weigh their batches {_listed(fit.weights)}, and {unknown}"
            return cannot_tell(Kind.NO_JOINED_STEP, text)
    why = first_line(known.run(plain).run.verdict.message) or "its inputs were not the ranks'"
    if (op := _mixing_collective(steps)) and not known.ranks.fault:
        text = (
            f"the ranks' losses depend on each other's samples, through {op} before backward, "
            f"so only one process on all their batches could check them. That did not work: {why}"
        )
        return cannot_tell(Kind.NO_JOINED_STEP, text)
    note = f"the reference ran each rank's batch by itself, since a joined one did not work: {why}"
    outcome = _verdict(known, mean, Agreement.NO_JOINED_STEP, note)
    if outcome.status == Status.PASSED and known.run(shares[0]).steps[-1].has_shrunk:
        text = (
            "the script expects the whole batch in one process, so only a joined one can show "
            "whether its loss has the right scale, and that did not work"
        )
        return cannot_tell(Kind.NO_JOINED_STEP, f"{text}: {why}")
    return outcome


def _mixing_collective(steps: Steps) -> str:
    """Names a collective that may explain why the ranks' step is not the mean of their own.

    It cannot explain gradients that are all wrong by one factor.
    """
    if steps.kind not in NOISY or steps.kind == Kind.UPDATE or common_ratio(steps.evidence):
        return ""
    return steps.evidence.fact(Fact.SHARED_BEFORE_BACKWARD) or ""


def _mean(known: Known, shares: tuple[Replay, ...], weights: list[list[float]]) -> _Judged:
    return _judged(known, shares[0], known.mean(shares, weights))


def _by_targets(known: Known, shares: tuple[Replay, ...], only_averaged: bool) -> list[list[float]]:
    """Returns, for each step, the fraction of the loss's targets that each rank's batch has."""
    steps = zip(*(known.run(share).steps[: known.taken] for share in shares), strict=False)
    counts = [
        [(each.averaged_targets if only_averaged else each.targets) or 1 for each in step]
        for step in steps
    ]
    return [[number / sum(step) for number in step] for step in counts]


def _is_one(number: float, dtype: str) -> bool:
    return abs(number - 1) < max(1e-3, 3 * rounding(dtype))


def _unequal_means(known: Known, step: int, weights: list[float]) -> Outcome:
    text = (
        "the gradient is a mean of unequal means: each rank's loss counts equally, but one "
        f"process would weigh them {_listed(weights)}, as when they have unequal numbers of "
        "tokens; a mean of their means is not the mean over all"
    )
    found = Difference(Kind.UNEQUAL_MEANS, text)
    return Outcome(Status.FAILED, report(found, when=f"step {known.number_of(step)}"), [found.kind])


def _verdict(
    known: Known, judged: _Judged, agreement: Agreement = Agreement.JOINED, note: str = ""
) -> Outcome:
    """The only way to a pass."""
    steps, reference, run = judged.with_noise(known).steps, known.run(judged.replay), known.ranks
    if found := steps.difference:
        if steps.unrepeatable:
            return run.ending() or cannot_tell(Kind.UNREPEATABLE, steps.unrepeatable.text)
        # Ranks that disagree show more than a reference does, which may share rank 0's fault.
        own = run.invariants
        is_known = 0 < own.fault_step < steps.failed_at or found.kind == own.kind
        if (is_known or not found.is_fault) and (ending := run.ending()):
            return ending
        steps.evidence.try_microbatches = partial(_microbatches, known, judged.replay, steps)
        text = report(found, steps.evidence, f"step {known.number_of(steps.failed_at)}")
        if not found.is_fault:
            return Outcome(Status.NOT_CHECKED, text, [found.kind])
        if own.fault and (found.kind not in NOISY or own.kind == Kind.SAME_BATCH):
            text += f"\n\n{own.fault}"
        return Outcome(Status.FAILED, text, [found.kind], rows=steps.rows())
    most = 0 if known.request.whole_job else known.request.steps or 0
    if other := run.ending() or _other_length(known, reference):
        return other
    if (outcome := steps.conclusion(most)).status == Status.PASSED:
        outcome.found = [agreement]
        notes = {key: text for (_, key), text in reversed(settings.chosen(reference.steps).items())}
        told = (
            judged.replay.devices and f"the reference was told of {judged.replay.devices} devices"
        )
        outcome.add(Heading.NOTE, *notes.values(), note)
        outcome.add(Heading.CHANGED, told or "", *reference.run.under(Heading.CHANGED))
    return outcome


def _other_length(known: Known, reference: ReferenceRun) -> Outcome | None:
    most, taken = len(known.numbers) or known.request.steps or 0, known.taken
    wanted = min(len(reference.steps), most)
    # Its own loader would have had more.
    if taken == wanted or (taken < wanted and reference.steps[-1].has_ended):
        return None
    ours, theirs = (f"{'at least ' * (n == most)}{count(n, 'step')}" for n in (taken, wanted))
    found = Difference(Kind.STEPS, f"the ranks take {ours}, and the reference takes {theirs}")
    may_differ = taken > wanted and known.judged.arguments != known.reference.arguments
    return Outcome(Status.NOT_CHECKED if may_differ else Status.FAILED, report(found), [found.kind])


def _microbatches(
    known: Known, replay: Replay, steps: Steps, measure: Measure
) -> list[list[float]]:
    """Returns some elements of a gradient after each microbatch.

    Each share runs by itself, since the script would cut a joined batch elsewhere.
    """
    if steps.evidence.ranks[0].backwards < 2 or known.reference.size > 1:
        return []
    elements = tuple(tuple(at) for at, *_ in measure.sample)
    replays = (replace(s, traced=measure.name, elements=elements) for s in _shares(known, replay))
    runs = [known.run(each) for each in replays]
    traced = [run.steps[steps.failed_at - 1].traced if run else [] for run in runs]
    if not all(traced) or len({*map(len, traced)}) > 1:
        return []
    by_microbatch = zip(*traced, strict=True)
    return [[*map(statistics.fmean, zip(*each, strict=True))] for each in by_microbatch]


def _no_reference(known: Known, reference: ReferenceRun) -> Outcome:
    run = reference.run
    why = run.verdict.text if run.verdict.outcome != "passed" else "it never steps there"
    text = f"the script runs on {known.judged}, but not as the reference, on {known.reference}"
    text += f": {why}{run.last_output()}"
    return known.ranks.ending() or cannot_tell(Kind.NO_REFERENCE, text)


def _listed(weights: list[float]) -> str:
    return " : ".join(f"{weight / (sum(weights) or 1):.3g}" for weight in weights)
