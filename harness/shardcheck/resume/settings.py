"""Do the learning rate and the optimizer's other settings go on as they did?"""

import math
from collections.abc import Iterator

from shardcheck.oracle.findings import Difference, Findings, Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.snapshot import Part
from shardcheck.protocol.whole_job import Reached
from shardcheck.protocol.wording import count, name_ranks
from shardcheck.resume.comparison import RecordedSteps, ResumeFindings, StepComparison
from shardcheck.resume.record import Schedule


def compare(runs: StepComparison, findings: list[Findings]) -> None:
    runs.found.compared.append("settings")
    changed: dict[str, list[tuple[int, Measure]]] = {}
    for found in findings:
        for each in (m for m in found.measures if m.kind == Kind.SETTING and m.is_wrong):
            changed.setdefault(each.key, []).append((found.step, each))
    for key, [(step, first), *_] in sorted(changed.items()):
        (_, got, was), name = first.sample[0], "learning rate (lr)" if key == "lr" else key
        text = f"the optimizer's {name} is {got:.6g} at step {step}, and was {was:.6g}"
        if key == "lr" and _grows_with_the_ranks(runs, [each for _, each in changed[key]]):
            runs.found.notes.append(f"{text}, as the script scales it with the ranks")
        else:
            text = f"on {name_ranks({m.rank for at, m in changed[key] if at == step})}, {text}"
            traced = _traced(runs, text, got, step)
            runs.found.faults.append(traced if key == "lr" else Difference(Kind.LOST_STATE, text))
    if "lr" not in changed:
        _compare_schedules(runs)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _grows_with_the_ranks(runs: StepComparison, rates: list[Measure]) -> bool:
    """Whether the learning rate has grown with the ranks, by one factor in every step."""
    ratio, pairs = len(runs.new) / len(runs.old), [each.sample[0][1:] for each in rates]
    factors = (ratio, ratio**0.5) if runs.is_resized else ()
    return any(all(_is_close(got, was * factor) for got, was in pairs) for factor in factors)


def _traced(runs: StepComparison, text: str, rate: float, step: int) -> Difference:
    """Traces a wrong learning rate to the step of the first run that had it."""
    rates = (next(iter(pauses.values())).rate for pauses in runs.first.pauses)
    steps = [n for n, old in enumerate(rates, 1) if old is not None and _is_close(old, rate)]
    if (again := step - runs.first.start + 1) in steps:
        return Difference(Kind.SCHEDULE_RESTARTS, f"{text}\n  that is step {again}'s")
    if steps:
        nearest = min(steps, key=lambda number: abs(number - step))
        return Difference(Kind.SCHEDULE_MISPLACED, f"{text}\n  that is step {nearest}'s")
    return Difference(Kind.LOST_SCHEDULER, text)


def _compare_schedules(runs: StepComparison) -> None:
    """The optimizer's state holds the rate, so a lost scheduler shows only later."""
    lost: dict[str, set[int]] = {}
    for rank in runs.new:
        old = (ranks.get(rank, next(iter(ranks.values()))) for ranks, _ in runs.steps)
        ours = [each for _, ranks in runs.steps for each in ranks[rank].schedules]
        for wanted in (
            each for record in old for each in record.schedules if each.has_set_the_rate
        ):
            runs.found.compared.append("schedulers")
            texts = [next(_departures(each, wanted), "") for each in ours if _fits(each, wanted)]
            if texts and all(texts):
                lost.setdefault(texts[0], set()).add(rank)
    for text, ranks in lost.items():
        if runs.is_resized:
            runs.found.notes.append(f"{text}, which may follow from the number of ranks")
        else:
            found = Difference(Kind.LOST_SCHEDULER, f"on {name_ranks(ranks)}, {text}")
            runs.found.faults.append(found)


def _fits(ours: Schedule, wanted: Schedule) -> bool:
    widths = ([*map(len, each.rates[:1])] for each in (ours, wanted))
    return ours.scheduler == wanted.scheduler and next(widths) == next(widths)


def _departures(ours: Schedule, wanted: Schedule) -> Iterator[str]:
    for ahead, step in enumerate(zip(ours.rates, wanted.rates, strict=False), 1):
        for got, was in zip(*step, strict=True):
            if not math.isclose(got, was, rel_tol=1e-6, abs_tol=1e-15):
                yield (
                    f"the scheduler {wanted.scheduler} is not restored: after "
                    f"{count(ahead, 'step')} of its own it sets the learning rate to {got:.6g}, "
                    f"and would have set {was:.6g}"
                )


def compare_to_the_end(
    found: ResumeFindings, first: RecordedSteps, rates: list[float], resumed: Reached
) -> None:
    """`rates` are the first run's from its save on. This also shows a schedule written by hand."""
    values = (key for ranks in first.records[:1] for each in ranks.values() for key in each.values)
    ours = resumed.rate_at_each_step()
    # A scheduler that watches a metric goes by values that skipping has left stale.
    if any(key.part == Part.SCHEDULER for key in values) or len(ours) <= len(first.records) + 1:
        return
    if not (rates and _is_close(ours[0], rates[0])):  # Another optimizer has stepped first.
        return
    found.compared.append("the learning rate of each later step")
    for step, (got, was) in enumerate(zip(ours, rates, strict=False), first.start):
        if not math.isclose(got, was, rel_tol=1e-6, abs_tol=1e-15):
            text = f"the learning rate (lr) is {got:.6g} at step {step:,}, and was {was:.6g}"
            return found.faults.append(Difference(Kind.LOST_SCHEDULER, text))
