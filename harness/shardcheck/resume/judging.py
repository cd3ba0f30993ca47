"""Compares each kind of state after a resume. If all are equal, so must the next steps be."""

from collections.abc import Sequence
from dataclasses import replace

from shardcheck.oracle.findings import Difference, Findings
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.snapshot import Part
from shardcheck.oracle.steps import Steps
from shardcheck.protocol.wording import count, name_ranks
from shardcheck.resume import copies, generators, samples, settings, state
from shardcheck.resume.comparison import Ranks, RecordedSteps, ResumeFindings, StepComparison


def judge(
    first: RecordedSteps, resumed: RecordedSteps, reruns: Sequence[RecordedSteps] = ()
) -> ResumeFindings:
    """`reruns` repeat the resumed run with a jitter."""
    runs = StepComparison(first, resumed)
    findings = list(runs.findings())
    state.compare(runs)
    copies.compare(runs)
    settings.compare(runs, findings)
    equal_steps = _compare_samples_and_random_state(runs)
    if not runs.found.faults:
        steps = min(equal_steps, 1) if runs.is_resized else equal_steps
        noise = [list(StepComparison(resumed, each).findings()) for each in reruns if each.records]
        _compare_results(runs, steps, findings, noise)
    runs.found.jitter *= all(each.records for each in reruns)
    return runs.found


def _lost_generators(runs: StepComparison) -> dict[str, list[int]]:
    """Returns the generators that are drawn from and were not restored, with their ranks."""
    lost: dict[str, list[int]] = {}
    for rank, record in runs.new.items():
        own = [ranks[rank] for ranks in runs.first.records]
        used = {name for each in own for name in (*each.drawn_before, *each.drawn_inside)}
        for name in sorted(generators.differing(record.generators, own[0].generators) & used):
            lost.setdefault(name, []).append(rank)
    return lost


def _compare_samples_and_random_state(runs: StepComparison) -> int:
    """Returns the number of steps that read the same."""
    found, lost = runs.found, {} if runs.is_resized else _lost_generators(runs)
    old, new = (
        [{rank: pause.batch for rank, pause in step.items()} for step in run.pauses]
        for run in (runs.first, runs.resumed)
    )
    equal_steps, read = samples.compare(old, runs.first.start, new[: len(runs.steps)], bool(lost))
    if runs.is_resized:
        found.not_compared.append("the random state, which is each rank's own")
    else:
        found.compared.append("random state")
    if any(batch.digests or batch.indices for batch in new[0].values()):
        found.compared.append("samples")
    else:
        found.not_compared.append("the samples, as no loader or hook saw them")
    found.faults += [read] if read and read.is_fault else []
    note = read.text if read and not read.is_fault else ""
    if not lost:
        found.notes += filter(None, [note])
        return equal_steps
    late = {
        name: ranks for name, ranks in lost.items() if _is_late(runs, name, ranks[0], bool(read))
    }
    which = ", ".join(f"{name}'s on {name_ranks(ranks)}" for name, ranks in (late or lost).items())
    text = f"the random state is {'restored too late' if late else 'not restored'}: {which}"
    kind = Kind.LATE_RANDOM_STATE if late else Kind.LOST_RANDOM_STATE
    found.random = Difference(kind, f"{text}, so {note}" if note else text, is_fault=bool(late))
    return equal_steps


def _is_late(runs: StepComparison, generator: str, rank: int, reads_otherwise: bool) -> bool:
    """The step begins with the very state of the save, though the first run had drawn since."""
    new, (old, *later) = runs.new[rank], (ranks[rank] for ranks in runs.first.records)
    to_come = old.drawn_inside.union(*(each.drawn_before | each.drawn_inside for each in later))
    has_an_effect = reads_otherwise or generator in to_come
    saved = old.at_the_save.get(generator, ())
    return has_an_effect and generators.digest(new.generators[generator]) in saved


def _compare_results(
    runs: StepComparison, equal_steps: int, findings: list[Findings], noise: list[list[Findings]]
) -> None:
    found, start = runs.found, runs.first.start

    def results(run: list[Findings]) -> list[Findings]:
        """The settings have been judged, and each step was taken with the first run's."""
        own = (each for each in run if each.step < start + equal_steps)
        return [replace(f, measures=[m for m in f.measures if m.kind != Kind.SETTING]) for f in own]

    steps = Steps(results(findings), reruns=tuple(map(results, noise)))
    done = steps.failed_at - start if steps.difference else equal_steps
    if steps.difference and (why := _why_they_may_differ(runs, *runs.steps[done])):
        found.not_compared.append(f"the results from step {steps.failed_at}, {why}")
    elif steps.difference:
        kind = Kind.DEPENDS_ON_THE_RANKS if runs.is_resized else Kind.UNSAVED_STATE
        found.faults.append(Difference(kind, f"at step {steps.failed_at}, {steps.difference.text}"))
        found.jitter = 0.0 if steps.is_gross else steps.next_jitter()
    elif not equal_steps:
        found.not_compared.append("the steps' results, as they read other samples")
    found.faults += filter(None, [None if found.faults else copies.after(runs, done)])
    found.compared += [f"the results of {count(done, 'step')}"] if done else []


def _why_they_may_differ(runs: StepComparison, old: Ranks, new: Ranks) -> str:
    parts = (part for each in old.values() for own in each.gradients.values() for part in own)
    if any(part["values"] is not None and not part["values"].isfinite().all() for part in parts):
        return "as the first run's gradients are not finite there"
    if runs.is_resized:
        buffers = (
            key.name for each in new.values() for key in each.values if key.part == Part.BUFFER
        )
        if any(name.endswith("running_mean") for name in buffers):
            return "as batch norm sees other batches"
        draws = any(record.drawn_inside or record.drawn_before for record in old.values())
    else:
        draws = any(
            (runs.found.random and old[rank].drawn_before)
            or (each.drawn_inside and each.last_draws != old[rank].last_draws)
            for rank, each in new.items()
        )
    return "as other random numbers are drawn" if draws else ""
