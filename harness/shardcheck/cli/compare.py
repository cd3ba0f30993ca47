"""Run a training script and a reference, and name the first tensor in which they differ.

The reference is the same script, by default on one CPU rank. Exits with 0 if the two agree, 1 on a
fault, and 2 if nothing could be compared.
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
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.wording import first_line
from shardcheck.results.files import Errors, Result, Run, Writer
from shardcheck.verdict.comparison import Point, title

if TYPE_CHECKING:
    from shardcheck.launch.comparing import Outcome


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
    if options.seed is not None:  # Ranks that draw their data now draw the same, by our doing.
        request.ignored.append("batches")
    arguments = _reference_arguments(request.arguments, options.reference_args)
    if options.results.suffix != ".json":
        raise CommandError(f"--results: {options.results} must end in .json")
    started, began = datetime.now(timezone.utc), time.monotonic()
    with scripts.serving(options.backend, options.reference_backend) as (server, backends):
        from shardcheck.launch.comparing import Side, compare

        sizes = map(scripts.size_on, backends, (options.world_size, options.reference_size))
        judged, reference = map(Side, backends, sizes, (request.arguments, arguments))
        scripts.say(f"comparing {request.target} on {judged} with {reference}")
        outcome = compare(server, request, judged, reference, options.timeout)

    verdict = {"passed": "passed", "failed": "FAILED", "skipped": "nothing could be compared"}
    print(f"shardcheck: {verdict[outcome.outcome]}: {outcome.text}")
    for note in outcome.notes if outcome.points else ():
        print(f"not compared: {note}")
    test_id = f"{request.target}::{shlex.join(['compare', *request.arguments])}"
    run = _results(outcome, test_id, judged.backend, judged.size)
    run.started, run.tests[0].seconds = started.isoformat(), time.monotonic() - began
    Writer(options.results).write(run)
    if outcome.points:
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
    shares = [
        p.measure.error / p.measure.scale for p in outcome.points if p.measure.scale > p.allowed
    ]
    result.worst_error = max(filter(math.isfinite, shares), default=None)
    errors = Errors(test_id, backend.name, size, list(map(_row, outcome.points)), outcome.notes)
    return Run(
        complete=True,
        versions={"shardcheck": version("shardcheck"), "python": platform.python_version()},
        machine={"platform": platform.platform()},
        backends=[asdict(backend)],
        tests=[result],
        errors=[errors] if outcome.points else [],
    )


def _row(point: Point) -> list[object]:
    kind, error = point.measure.kind, point.measure.error
    name = title(kind, point.measure.name, point.step)
    allowed = point.allowed if math.isfinite(point.allowed) else 0.0
    return [point.step, kind, name, error if math.isfinite(error) else None, allowed]
