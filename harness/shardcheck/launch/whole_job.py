"""The controller's side of following a job to its end. Nothing that skipping causes is a fault."""

from collections.abc import Callable
from dataclasses import replace

from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.scripts import Heading, RunScript
from shardcheck.protocol.whole_job import ALL_STEPS, Event, Reached
from shardcheck.protocol.wording import count
from shardcheck.watch.run import ScriptRun

_AROUND_A_FAULT = 3
_TOLD = (Event.EVALUATION, Event.SAVE, Event.LOAD, Event.EPOCH_END)


def run_until_sure(start: Callable[[RunScript], ScriptRun], request: RunScript) -> ScriptRun:
    """Runs again, with less skipped, if a run skipped an odd step or went wrong after skipping.

    If all steps up to the fault fit in the budget, none is skipped. Otherwise the steps around it
    run in full, and if the fault then moves on to a skipped step, the script cannot be skipped.
    """
    run = start(request)
    if (job := request.whole_job) and (odd := run.reached.odd_step) and not run.fault:
        run = start(replace(request, whole_job=replace(job, runs=(odd, odd + 1))))
    if not job or not _is_in_doubt(run):
        return run
    step, seconds = run.reached.step, run.seconds_of_a_step
    if step * seconds > job.budget / 2 and step > run.reached.first_skipped + _AROUND_A_FAULT:
        around = step - _AROUND_A_FAULT, step + _AROUND_A_FAULT
        again = start(replace(request, whole_job=replace(job, runs=around)))
        if not _is_in_doubt(again) or again.reached.step == step:
            return again
    return start(replace(request, whole_job=replace(job, runs=ALL_STEPS)))


def _is_in_doubt(run: ScriptRun) -> bool:
    """Replicas that disagree in a step that ran in full do so with skipping or without."""
    first = run.reached.first_skipped
    is_early = 0 < run.invariants.fault_step < first
    return bool(first and run.fault and not is_early)


def say_how_far(outcome: Outcome, reached: Reached, budget: float | None) -> Outcome:
    """Adds that to a pass, which it turns into "not checked" if an optimizer was left out."""
    if outcome.status != Status.PASSED:
        return outcome
    if budget is not None and reached.step:
        seen = [count(reached.events[event], event) for event in _TOLD if event in reached.events]
        end = "" if reached.has_stopped else " and the exit"
        text = f"step {reached.step:,}{end}{': ' * bool(seen)}{', '.join(seen)}"
        outcome.add(Heading.REACHED, f"{text}; ran {count(reached.in_full, 'step')} in full")
    if reached.is_over_budget:
        unseen = (
            f"any {event}, " for event in _TOLD[:2] + _TOLD[3:] if event not in reached.events
        )
        outcome.add(
            Heading.NOT_CHECKED,
            f"{''.join(unseen)}the exit, or anything else after step {reached.step:,}, as the "
            f"budget of {budget:g} s ran out; see --budget",
        )
    if reached.unchecked:
        text = f"an optimizer never stepped: {'; '.join(reached.unchecked)}"
        text += ". Let it run for longer" * reached.has_stopped
        return replace(
            outcome, status=Status.NOT_CHECKED, text=f"{text}\napart from that, {outcome.text}"
        )
    return outcome
