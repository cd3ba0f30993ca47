"""Run a training script and a reference, and name the first tensor in which they differ.

The reference is the same script on one CPU rank, given what the ranks read. No file is changed.
Exits with 0 if the two agree, 1 on a fault, and 2 if they could not be compared.
"""

import argparse
import math
import os
import platform
import select
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import datetime, timezone
from importlib.metadata import version
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING

from shardcheck.cli import scripts
from shardcheck.cli.suites import CommandError
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.wording import first_line
from shardcheck.results.files import Errors, Result, Run, Writer

if TYPE_CHECKING:
    from shardcheck.compare.outcome import Outcome, Row

_MOST_INPUT = 2**30


def _configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=scripts.positive, default=3, metavar="K", help="default: 3")
    add("--reference-size", type=scripts.positive, default=1, metavar="N", help="default: 1")
    add("--reference-backend", default="cpu", metavar="BACKEND", help="default: cpu")
    about = "added to the script's arguments; if the first is no option, used in their place"
    add("--reference-args", metavar='"..."', help=about)
    add("--seed", type=_seed, metavar="N", help="seed every rank alike before the script starts")
    about = "for shardcheck report; default: %(default)s"
    add("--results", type=Path, default="shardcheck-compare.json", metavar="FILE", help=about)
    about = "where files cannot be protected, let the script change them"
    add("--allow-writes", action="store_true", help=about)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def run(arguments: list[str]) -> int:
    started, began = datetime.now(timezone.utc), time.monotonic()
    with (
        scripts.serving("shardcheck.scripts.session", "shardcheck.compare.rank") as (server, _),
        _ended_by_signals(),
    ):
        options = scripts.parse(_joined(arguments), "compare", __doc__, _configure)
        request = replace(scripts.request_of(options), steps=options.steps, seed=options.seed)
        own = _reference_arguments(request.arguments, options.reference_args)
        if options.results.suffix != ".json":
            raise CommandError(f"--results: {options.results} must end in .json")
        writer = Writer(options.results)
        backend, other = scripts.backends_of(server, options.backend, options.reference_backend)
        _keep_to_this_machine(options, backend)
        with scripts.launching(
            server, [_saved_input(server.scratch), "", ""], options, backend, request
        ) as launcher:
            from shardcheck.compare.runs import Runs, Side
            from shardcheck.protection import CannotProtect

            judged = Side(backend, launcher.node.size, request.arguments)
            reference = Side(other, scripts.size_on(other, options.reference_size), own)
            scripts.say(f"shardcheck: comparing {request.target} on {judged} with {reference}")
            runs = Runs(launcher, request, judged, reference, options.allow_writes, _show_progress)
            try:
                outcome = runs.compare()
            except CannotProtect as error:
                raise CommandError(str(error)) from None
    _show_progress("")
    verdict = {"passed": "passed", "failed": "FAILED", "skipped": "not checked"}
    lists = {
        verdict[outcome.outcome]: [outcome.text],
        "compared": [f"each {', '.join(outcome.compared)}"] if outcome.compared else [],
        "note": outcome.notes,
        "not compared": outcome.not_compared,
        "changed": outcome.changed,
        "warning": outcome.warnings,
    }
    print(*starmap(scripts.list_under, lists.items()), sep="", end="")
    test_id = f"{request.target}::{shlex.join(['compare', *request.arguments])}"
    results = _results(outcome, test_id, backend, runs.judged.size)
    results.started, results.tests[0].seconds = started.isoformat(), time.monotonic() - began
    writer.write(results)
    if outcome.rows:
        command = f"shardcheck report {shlex.quote(str(options.results))} --html compare.html"
        print(f"shardcheck: to plot the errors: {command}")
    return list(verdict).index(outcome.outcome)


@contextmanager
def _ended_by_signals() -> Iterator[None]:
    """As by Ctrl-C, so that what the runs have made is removed."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _joined(arguments: list[str]) -> list[str]:
    """argparse would take the value in `--reference-args --fast` for an option."""
    if "--reference-args" not in arguments[:-1]:
        return arguments
    at = arguments.index("--reference-args")
    return [*arguments[:at], "=".join(arguments[at : at + 2]), *arguments[at + 2 :]]


def _keep_to_this_machine(options: argparse.Namespace, backend: BackendInfo) -> None:
    """All nodes' ranks run here, and leave no log."""
    if (nodes := scripts.nodes_of(options)) > 1 and not options.world_size:
        options.world_size = nodes * scripts.size_on(backend, options.nproc_per_node)
    if nodes > 1:
        scripts.say(f"shardcheck: the ranks of all {nodes} nodes run on this machine")
        options.nproc_per_node = None
    options.nnodes, options.standalone, options.local_ranks_filter = "1", True, ""
    options.log_dir, options.redirects, options.tee = os.devnull, "0", "0"
    options.duplicate_stdout_filters = options.duplicate_stderr_filters = []


def _saved_input(folder: Path) -> str:
    """Each run gets the same. A terminal, or a pipe with nothing in it yet, gives none."""
    with open(path := folder / "input", "wb") as file:
        while not os.isatty(0) and select.select([0], [], [], 0.2)[0] and file.tell() < _MOST_INPUT:
            if not file.write(os.read(0, 2**20)):
                break
    return str(path)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        scripts.say(f"\r\033[K{text and 'shardcheck: '}{text}", end="")
    elif text:
        scripts.say(f"shardcheck: {text}")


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
        result.reason, result.cause = first_line(outcome.text), outcome.cause
        result.detail = f"{outcome.text}\n\n{outcome.reproduction}".strip()
    shares = [m.error / m.scale for _, m in outcome.rows if m.scale > m.allowed]
    result.worst_error = max(filter(math.isfinite, shares), default=None)
    notes = [*outcome.notes, *outcome.not_compared] + [
        f"the unchanged program: {text}" for text in outcome.changed
    ]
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
