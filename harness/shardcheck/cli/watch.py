"""Run a training script in torchrun's place, and end it at its first fault.

Names the rank and line of a crash, a mismatched collective, a deadlock or a race, and checks each
optimizer step. Exits with 0 if all is well, 1 on a fault, 2 if nothing could be checked, and 128
plus its number after a signal.

example:
  shardcheck watch --nproc-per-node 4 train.py --epochs 1
"""

import argparse
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from shardcheck.cli import scripts
from shardcheck.cli.common import CommandError
from shardcheck.oracle.outcome import Status
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import Heading, RunScript
from shardcheck.protocol.wording import first_line
from shardcheck.verdict.judge import Cause

if TYPE_CHECKING:
    from shardcheck.launch.scripts import ScriptLauncher
    from shardcheck.watch.run import ScriptRun

_MEETING_TIMEOUT = 600.0


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_check_options(parser)


def run(arguments: list[str]) -> int:
    from shardcheck.launch.control import needs_a_control, try_on_one_rank
    from shardcheck.watch import main

    with scripts.serving() as (server, streams):
        options = scripts.parse(arguments, sys.modules[__name__])
        request, [backend] = (
            scripts.request_of(options, main),
            scripts.backends_of(server, options.backend),
        )
        with scripts.launching(server, streams, options, backend, request) as launcher:
            from shardcheck.launch import stopping, torchrun

            nodes = launcher.node.meet()
            more = getattr(options, "signals_to_handle", "").replace(",", " ").split()
            stopping.forward_signals(launcher.forward, more)
            if nodes and nodes.rank:
                return torchrun.follow(nodes, server, _MEETING_TIMEOUT)
            leader = torchrun.Leader(nodes, server, _MEETING_TIMEOUT) if nodes else None
            launcher.placement = leader.placement.for_each_local_rank() if leader else None
            run, restarts = _watch(launcher, backend, request)
        if needs_a_control(run) and not launcher.signalled:
            options.nnodes, options.world_size, options.nproc_per_node = "1", None, "1"
            with suppress(CommandError), scripts.driving(server, options, backend, request) as one:
                try_on_one_rank(one, run, request, request.arguments)
        status, text = _conclude(run, restarts, launcher.signalled)
        print(text, end="", flush=True)
        if leader:
            leader.dismiss(status, text)
    return status


def _watch(
    launcher: "ScriptLauncher", backend: BackendInfo, request: RunScript
) -> tuple["ScriptRun", list[str]]:
    """The last attempt, and why each earlier one failed."""
    restarts: list[str] = []
    for attempt in range(launcher.node.config.max_restarts + 1):
        run = launcher.run(backend, launcher.node.size, request, attempt=attempt)
        if (
            launcher.signalled
            or run.verdict.kind not in (Cause.CRASH, Cause.EXCEPTION, Cause.DEVICE_ASSERT)
            or run.invariants.fault
        ):
            break
        restarts.append(f"attempt {attempt + 1} failed: {first_line(run.fault)}")
    return run, restarts


def _conclude(
    run: "ScriptRun", restarts: list[str], signalled: tuple[int, float] | None
) -> tuple[int, str]:
    outcome = run.outcome()
    if signalled:
        number = signalled[0]
        warnings = "".join(f"shardcheck: warning: {text}\n" for text in outcome[Heading.WARNING])
        return 128 + number, f"\nshardcheck: stopped by {signal.Signals(number).name}\n{warnings}"
    if outcome.status == Status.PASSED:
        outcome.add(Heading.WARNING, *restarts)
    return outcome.status.exit_code, f"\n{outcome}"
