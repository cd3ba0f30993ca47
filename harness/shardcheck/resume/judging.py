"""Compares each kind of state after a resume. If all are equal, so must the next steps be."""

from collections.abc import Iterator

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.tensors import distance, largest
from shardcheck.oracle.tolerance import rounding
from shardcheck.protocol.wording import count, name_ranks
from shardcheck.resume import averages, generators, samples, settings, state
from shardcheck.resume.comparison import Ranks, RecordedSteps, ResumeFindings, StepComparison

_LEAST_SHARE = 1e-3
"""Of a gradient's norm, by which it may differ. A device need not sum in the same order twice."""
_Wholes = dict[str, torch.Tensor]


def judge(first: RecordedSteps, resumed: RecordedSteps) -> ResumeFindings:
    runs = StepComparison(first, resumed)
    for compare in (state.compare, averages.compare, settings.compare, _compare_random_state):
        compare(runs)
    equal_steps = _compare_samples(runs)
    if not runs.found.faults:
        _compare_results(runs, min(equal_steps, 1) if runs.is_resized else equal_steps)
    return runs.found


def _compare_random_state(runs: StepComparison) -> None:
    if runs.is_resized:
        return runs.found.not_compared.append("the random state, which is each rank's own")
    runs.found.compared.append("random state")
    lost: dict[str, list[int]] = {}
    for rank, record in runs.new.items():
        used = {name for ranks in runs.first.records for name in ranks[rank].drawn}
        differing = generators.differing(record.generators, runs.old[rank].generators)
        for name in sorted(differing & used):
            lost.setdefault(name, []).append(rank)
    if lost:
        which = ", ".join(f"{name}'s on {name_ranks(ranks)}" for name, ranks in lost.items())
        runs.found.random = f"the random state is not restored: {which}"


def _compare_samples(runs: StepComparison) -> int:
    """Returns the number of steps that read the same."""
    found = runs.found
    old, new = (
        [{rank: pause.batch for rank, pause in step.items()} for step in run.pauses]
        for run in (runs.first, runs.resumed)
    )
    read = samples.compare(old, runs.first.start, new[: len(runs.steps)], bool(found.random))
    if any(batch.digest or batch.indices for batch in new[0].values()):
        found.compared.append("samples")
    else:
        found.not_compared.append("the samples, as no loader or hook saw them")
    found.faults += filter(None, [read.fault])
    if read.note and found.random:
        found.random += f", so {read.note}"
    elif read.note:
        found.notes.append(read.note)
    return read.equal_steps


def _compare_results(runs: StepComparison, steps: int) -> None:
    found, done = runs.found, 0
    for old, new in runs.steps[:steps]:
        if fault := next(_other_results(runs, old, new), None):
            if why := _why_they_may_differ(runs, old, new):
                found.not_compared.append(f"the results from step {runs.first.start + done}, {why}")
                break
            cause = "state that the checkpoint lacks, such as a counter in the script"
            cause += ", or to a loss that depends on the ranks" if runs.is_resized else ""
            text = f"at step {runs.first.start + done}, {fault}"
            return found.faults.append(f"{text}\n  all else is equal, which points to {cause}")
        if fault := averages.fault_after(runs, done := done + 1):
            return found.faults.append(fault)
    found.compared += [f"the results of {count(done, 'step')}"] if done else []
    if not steps:
        found.not_compared.append("the steps' results, as they read other samples")


def _why_they_may_differ(runs: StepComparison, old: Ranks, new: Ranks) -> str:
    if runs.is_resized:
        if any(what.endswith("running_mean") for record in new.values() for what in record.values):
            return "as batch norm sees other batches"
        draws = any(record.draws_inside or record.draws_before for record in old.values())
    else:
        draws = any(
            (runs.found.random and old[rank].draws_before)
            or (each.draws_inside and each.last_draws != old[rank].last_draws)
            for rank, each in new.items()
        )
    return "as other random numbers are drawn" if draws else ""


def _other_results(runs: StepComparison, old: Ranks, new: Ranks) -> Iterator[str]:
    wanted, got = _wholes(runs, old, new, "gradients")
    share = max(_LEAST_SHARE, *(4 * rounding(record.dtype) for record in new.values()))
    least = max(map(_norm, wanted.values()), default=0.0) / 100  # Below it, rounding is all.
    for name, gradient in wanted.items():
        if name not in got:
            yield f"{name} gets no gradient, and had one"
        elif (error := _norm(got[name].double() - gradient)) > share * max(_norm(gradient), least):
            yield f"the gradient of {name} is off by {error / max(_norm(gradient), 1e-30):.1%}"
    before, after = _wholes(runs, old, new, "updated") if not runs.found.notes else ({}, {})
    for name in (name for name in before if name in after and name in wanted):
        allowed = rounding(before[name].dtype) * largest(before[name])
        if got[name].equal(wanted[name]) and distance(after[name], before[name]) > allowed:
            yield f"the update of {name} differs, from the same gradient"


def _wholes(runs: StepComparison, old: Ranks, new: Ranks, kind: str) -> list[_Wholes]:
    parts = ({rank: getattr(each, kind) for rank, each in ranks.items()} for ranks in (old, new))
    return [
        {
            name: shards.assemble([part for rank in ranks for part in rank], shape)
            for name, (shape, ranks) in snapshot.tensors.items()
        }
        for snapshot in runs.snapshots(*parts)
    ]


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())
