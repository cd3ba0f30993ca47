"""Run a training script in torchrun's place, and end it at its first fault.

Names the rank and line of a crash, a mismatched collective, a deadlock or a race, and checks each
optimizer step. Exits with 0 if all is well, 1 on a fault, and 2 if nothing could be checked.
"""

import argparse

from shardcheck.cli import scripts
from shardcheck.cli.suites import CommandError
from shardcheck.protocol.scripts import RANK_MODULE
from shardcheck.protocol.wording import count

configure = scripts.configure


def main(options: argparse.Namespace) -> int:
    request = scripts.request_of(options)
    with scripts.serving(RANK_MODULE, options.backend) as (server, [backend]):
        from shardcheck.launch.scripts import run_script

        size = scripts.size_on(backend, options.world_size)
        run = run_script(server, backend, size, request, options.timeout)
    if run.fault:
        print(f"\nshardcheck: FAILED: {run.fault}")
        return 1
    if run.verdict.outcome != "passed":
        raise CommandError(f"nothing could be checked: {run.verdict.message}")
    steps = count(run.invariants.steps, "optimizer step")
    done = f"{steps} and {count(run.collectives, 'collective')}"
    print(f"\nshardcheck: passed: {done} on {count(size, 'rank')} of {backend.name}")
    scripts.list_under("not checked", [*run.notes, *run.invariants.gaps()])
    scripts.list_under("changed", run.changes)
    return 0
