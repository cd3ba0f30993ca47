"""Run a training script and a reference, and name the first tensor in which they differ.

The reference is the same script, by default on one CPU rank. Exits with 0 if the two agree, 1 on a
fault, and 2 if they could not be compared.
"""

import argparse
import math
import platform
import shlex
import time
from dataclasses import asdict, replace
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from shardcheck.cli import scripts
from shardcheck.cli.suites import CommandError
from shardcheck.compare.request import RANK_MODULE
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.wording import first_line
from shardcheck.results.files import Errors, Result, Run, Writer

if TYPE_CHECKING:
    from shardcheck.compare.outcome import Outcome, Row


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=scripts.positive, default=3, metavar="K", help="default: 3")
    add("--reference-size", type=scripts.positive, default=1, metavar="N", help="default: 1")
    add("--reference-backend", default="cpu", metavar="BACKEND", help="default: cpu")
    about = "added to the script's arguments; if the first is no option, used in their place"
    add("--reference-args", metavar='"..."', help=about)
    add("--seed", type=_seed, metavar="N", help="seed every rank alike before the script starts")
    about = "for shardcheck report; default: %(default)s"
    add("--results", type=Path, default="shardcheck-compare.json", metavar="FILE", help=about)
    scripts.configure(parser)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def main(options: argparse.Namespace) -> int:
    request = replace(scripts.request_of(options), steps=options.steps, seed=options.seed)
    arguments = _reference_arguments(request.arguments, options.reference_args)
    if options.results.suffix != ".json":
        raise CommandError(f"--results: {options.results} must end in .json")
    started, began = datetime.now(timezone.utc), time.monotonic()
    with scripts.serving(RANK_MODULE, options.backend, options.reference_backend) as (
        server,
        backends,
    ):
        from shardcheck.compare.runs import Runs, Side

        sizes = map(scripts.size_on, backends, (options.world_size, options.reference_size))
        judged, reference = map(Side, backends, sizes, (request.arguments, arguments))
        scripts.say(f"comparing {request.target} on {judged} with {reference}")
        outcome = Runs(server, request, judged, reference, options.timeout).compare()

    verdict = {"passed": "passed", "failed": "FAILED", "skipped": "not checked"}
    print(f"shardcheck: {verdict[outcome.outcome]}: {outcome.text}")
    if outcome.compared:
        print(f"compared: each {', '.join(outcome.compared)}")
    scripts.list_under("not compared", outcome.not_compared)
    scripts.list_under("changed", outcome.changed)
    test_id = f"{request.target}::{shlex.join(['compare', *request.arguments])}"
    run = _results(outcome, test_id, judged.backend, judged.size)
    run.started, run.tests[0].seconds = started.isoformat(), time.monotonic() - began
    Writer(options.results).write(run)
    if outcome.rows:
        command = f"shardcheck report {shlex.quote(str(options.results))} --html compare.html"
        print(f"to plot the errors: {command}")
    return list(verdict).index(outcome.outcome)


def _reference_arguments(arguments: list[str], given: str | None) -> list[str]:
    try:
        words = shlex.split(given or "")
    except ValueError as error:
        raise CommandError(f"--reference-args: {error}") from None
    adds = given is None or (words and (words[0].startswith("-") or "=" in words[0]))
    return [*arguments, *words] if adds else words


def _results(outcome: "Outcome", test_id: str, backend: BackendInfo, size: int) -> Run:
    result = Result(test_id, backend.name, size, outcome.outcome)
    if outcome.outcome != "passed":
        result.reason, result.detail = first_line(outcome.text), outcome.text
    shares = [m.error / m.scale for _, m in outcome.rows if m.scale > m.allowed]
    result.worst_error = max(filter(math.isfinite, shares), default=None)
    notes = outcome.not_compared + [f"the unchanged program: {text}" for text in outcome.changed]
    errors = Errors(test_id, backend.name, size, list(map(_row, outcome.rows)), notes)
    return Run(
        complete=True,
        versions={"shardcheck": version("shardcheck"), "python": platform.python_version()},
        machine={"platform": platform.platform()},
        backends=[asdict(backend)],
        tests=[result],
        errors=[errors] if outcome.rows else [],
    )


def _row(row: "Row") -> list[object]:
    step, measure = row
    error = measure.error if math.isfinite(measure.error) else None
    allowed = measure.allowed if math.isfinite(measure.allowed) else 0.0
    return [step, measure.kind, measure.title or measure.name, error, allowed]
