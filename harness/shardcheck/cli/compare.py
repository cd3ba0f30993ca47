"""Check a training script's first steps against one process, and name the first wrong tensor.

The reference is the same script on one CPU rank, given what the ranks read. No file is changed.
Exits with 0 if the two agree, 1 on a fault, and 2 if they could not be compared.

example:
  shardcheck compare --nproc-per-node 4 train.py --epochs 1
"""

import argparse
import math
import shlex
import sys
from dataclasses import replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from shardcheck.cli import scripts
from shardcheck.protocol.capabilities import backend_for
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import WATCH_MODULE
from shardcheck.protocol.wording import first_line
from shardcheck.results.files import Errors, Result, Run
from shardcheck.verdict.outcome import Outcome

if TYPE_CHECKING:
    from shardcheck.compare.outcome import CompareOutcome, Row


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_check_options(parser)
    add = parser.add_argument
    add(
        "--steps",
        type=scripts.positive,
        default=3,
        metavar="K",
        help="steps to compare; default: 3",
    )
    add(
        "--reference-size",
        type=scripts.positive,
        default=1,
        metavar="N",
        help="the reference's ranks; default: 1",
    )
    add(
        "--reference-backend",
        default="cpu",
        metavar="NAME",
        help="the reference's backend; default: cpu",
    )
    about = "added to the reference's arguments, or used in their place if the first is no option"
    add("--reference-args", metavar='"..."', help=about)
    add("--seed", type=_seed, metavar="N", help="also compare with all ranks seeded alike")
    scripts.add_protection_options(parser, "compare")


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def run(arguments: list[str]) -> int:
    started = datetime.now(timezone.utc)
    with (
        scripts.serving("shardcheck.scripts.session", WATCH_MODULE, "shardcheck.compare.rank") as (
            server,
            _,
        ),
        scripts.ended_by_signals(),
    ):
        options = scripts.parse(
            scripts.joined(arguments, "--reference-args"), sys.modules[__name__]
        )
        request = replace(scripts.request_of(options), steps=options.steps, seed=options.seed)
        own = _reference_arguments(request.arguments, options.reference_args)
        writer = scripts.writer_of(options)
        backend, other = scripts.backends_of(server, options.backend, options.reference_backend)
        scripts.keep_to_this_machine(options, backend)
        with scripts.launching(
            server, [scripts.saved_input(server.scratch), "", ""], options, backend, request
        ) as launcher:
            from shardcheck.compare.runs import CompareRuns, RunConfig

            judged = RunConfig(backend, launcher.node.size, request.arguments)
            reference = RunConfig(other, scripts.size_on(other, options.reference_size), own)
            scripts.say(f"shardcheck: comparing {request.target} on {judged} with {reference}")
            runs = CompareRuns(launcher, request, judged, reference, scripts.show_progress)
            outcome = runs.compare()
    lists = {
        "compared": [f"each {', '.join(outcome.compared)}"] if outcome.compared else [],
        "note": outcome.notes,
        "not compared": outcome.not_compared,
        "changed": outcome.changed,
        "warning": outcome.warnings,
    }
    status = scripts.conclude(Outcome(outcome.outcome, outcome.text, lists))
    test_id = f"{request.target}::{shlex.join(['compare', *request.arguments])}"
    size = runs.judged.size
    writer.write(_results(outcome, test_id, backend_for(backend, size), size, started))
    if outcome.rows:
        command = f"shardcheck report {shlex.quote(str(options.results))} --html compare.html"
        print(f"shardcheck: to plot the errors: {command}")
    return status


def _reference_arguments(arguments: list[str], given: str | None) -> list[str]:
    words = scripts.words_of("--reference-args", given)
    adds = given is None or (words and (words[0].startswith("-") or "=" in words[0]))
    return [*arguments, *words] if adds else words


def _results(
    outcome: "CompareOutcome", test_id: str, backend: BackendInfo, size: int, started: datetime
) -> Run:
    result = Result(test_id, backend.name, size, outcome.outcome)
    if outcome.outcome != "passed":
        result.reason, result.cause = first_line(outcome.text), outcome.cause
        result.detail = f"{outcome.text}\n\n{outcome.reproduction}".strip()
    shares = [m.error / m.scale for _, m in outcome.rows if m.scale > m.allowed]
    result.worst_error = max(filter(math.isfinite, shares), default=None)
    notes = [*outcome.notes, *outcome.not_compared] + [
        f"the unchanged program: {text}" for text in outcome.changed
    ]
    errors = Errors(test_id, backend.name, size, list(map(_row, outcome.rows)), notes)
    results = scripts.results_of(result, backend, started)
    results.errors = [errors] if outcome.rows else []
    return results


def _row(row: "Row") -> list[object]:
    step, measure = row
    error = measure.error if math.isfinite(measure.error) else None
    allowed = measure.allowed if math.isfinite(measure.allowed) else 0.0
    return [step, measure.kind, measure.title or measure.name, error, allowed]
