"""Tells a script's own crash from a gap of the device that stands in for CUDA.

If the script fails at the same line on one rank, the cause is not its distribution. It is then
either a plain bug or something that the stand-in lacks, and nothing shows which.
"""

from dataclasses import replace

from shardcheck.launch.driver import Driver, Follower
from shardcheck.launch.one_rank_arguments import for_one_rank
from shardcheck.protocol.scripts import RunConfig, RunScript
from shardcheck.protocol.wording import first_line
from shardcheck.verdict.judge import Cause, Verdict
from shardcheck.watch import main as watch_main
from shardcheck.watch.run import ScriptRun

_LEAST_SECONDS, _MOST_SECONDS = 60.0, 600.0
_ADVICE = (
    "So this is no fault of distribution: it is a plain bug, or something that {} lacks. If the "
    "script runs on a GPU, a shardcheck_stubs.py beside it can supply what is lacking."
)
_STALE = " It may also follow from the steps that were skipped, which left the model untrained."


def needs_a_control(run: ScriptRun) -> bool:
    has_died = run.verdict.kind == Cause.CRASH and run.backend.simulated
    is_in_doubt = run.verdict.raising_rank in run.in_doubt or run.reached.first_skipped > 0
    has_raised = run.verdict.kind == Cause.EXCEPTION and is_in_doubt
    return (has_died or has_raised) and not run.invariants.fault


def try_on_one_rank(
    driver: Driver, run: ScriptRun, request: RunScript, arguments: list[str]
) -> None:
    """Turns the run's failure into "not checked", if one rank fails in the same way."""
    if not needs_a_control(run):
        return
    crash = run.verdict
    alone = crash if run.size == 1 else _control(driver, run, request, arguments).verdict
    if (alone.kind, alone.where) == (crash.kind, crash.where):
        where = ", and at the same line on a single rank" * (run.size > 1)
        head = f"the script fails on {run.backend.name}{where}"
        text = f"{head}: {crash.text}\n{_ADVICE.format(run.backend.name)}"
        text += _STALE * bool(run.reached.first_skipped)
        run.verdict, run.output = Verdict("skipped", text, kind=Cause.UNSUPPORTED), ""
    elif alone.outcome == "passed":
        crash.evidence.append("on a single rank, the script does not fail there")
    else:
        crash.evidence.append(f"on a single rank, it ends otherwise: {first_line(alone.message)}")


def _control(driver: Driver, run: ScriptRun, request: RunScript, arguments: list[str]) -> ScriptRun:
    """One rank needs as many times more steps to reach the end of an epoch."""
    launcher, steps = driver.launcher, (run.invariants.steps + 1) * run.size + 1
    if not launcher.choose_ranks:  # A dry run's model may fit nowhere but in a dry run.
        request = replace(request, entry=watch_main.__name__, observes=None)
    driver = driver.with_launcher(
        is_fresh=False,
        may_resize=False,
        local_size=None,
        choose_ranks=launcher.choose_ranks and (lambda size: [0]),
        timeout=min(launcher.timeout, max(3 * run.seconds, _LEAST_SECONDS), _MOST_SECONDS),
    )
    request = replace(
        request,
        steps=min(steps, request.steps or steps),
        keeps_to_one_rank=True,
        devices=min(request.devices, 1),
    )
    if (job := request.whole_job) and run.reached.step < job.first_steps:
        request = replace(request, whole_job=None)
    side = RunConfig(run.backend, 1, for_one_rank(arguments, run.size, driver.folder).arguments)
    return driver.run("the script again, on one rank", side, request, Follower())
