"""Check a training script against one process, and name the first wrong tensor.

The reference is the same script in one process, given what the ranks read. Steps that only repeat
are skipped, so that it reaches each evaluation and save, and the exit. No file is changed.
Exits with 0 if the two agree, 1 on a fault, and 2 if they could not be compared.

example:
  shardcheck compare --nproc-per-node 4 train.py --epochs 1
"""

import argparse
import math
import sys

from shardcheck.cli import scripts
from shardcheck.oracle.outcome import Outcome, Row
from shardcheck.protocol.scripts import Heading, RunConfig
from shardcheck.results.files import Errors, Run


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_check_options(parser)
    add = parser.add_argument
    scripts.add_length_options(
        parser, "compare the first K steps and no more; default: the whole job"
    )
    add(
        "--reference-size",
        type=scripts.positive,
        default=1,
        metavar="N",
        help="the reference's ranks; default: 1",
    )
    about = "the reference's backend; default: the ranks' card if --backend is not given, else cpu"
    add("--reference-backend", metavar="NAME", help=about)
    about = "added to the reference's arguments, or used in their place if the first is no option"
    add("--reference-args", metavar='"..."', help=about)
    add("--seed", type=_seed, metavar="N", help="also compare with all ranks seeded alike")
    scripts.add_protection_options(parser, "compare")


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def run(arguments: list[str]) -> int:
    from shardcheck.compare import main

    given = scripts.joined(arguments, "--reference-args")
    with scripts.checking(
        given, sys.modules[__name__], main, "shardcheck.compare.session"
    ) as check:
        options, request = check.options, check.request
        request.seed = options.seed
        own = _reference_arguments(request.arguments, options.reference_args)
        backend, other = scripts.backends_of(
            check.server, options.backend, options.reference_backend or "cpu"
        )
        driver = check.driver(backend)
        from shardcheck.compare.runs import CompareRuns

        judged = RunConfig(backend, driver.launcher.node.size, request.arguments)
        reference = RunConfig(other, scripts.size_on(other, options.reference_size), own)
        runs = CompareRuns(driver, request, judged, reference)
        # Whoever names a backend may be testing it, and the host then shows its faults.
        is_chosen = options.backend == "auto"
        runs.triages = not (backend.simulated and is_chosen)
        is_a_card = backend.device_type != "cpu" and not backend.simulated
        runs.trusts_the_device = is_a_card and is_chosen and not options.reference_backend
        against = "one process" if runs.trusts_the_device and reference.size == 1 else reference
        ranks = f"its own ranks of {backend.name}" if request.devices else judged
        scripts.say(f"shardcheck: comparing {request.target} on {ranks} with {against}")
        outcome = runs.compare()
    results = check.results(outcome, runs.judged)
    _add_errors(results, outcome)
    check.writer.write(results)
    if outcome.rows:
        check.offer_a_plot("the errors")
    return outcome.status.exit_code


def _reference_arguments(arguments: list[str], given: str | None) -> list[str]:
    words = scripts.words_of("--reference-args", given)
    adds = given is None or (words and (words[0].startswith("-") or "=" in words[0]))
    return [*arguments, *words] if adds else words


def _add_errors(results: Run, outcome: Outcome) -> None:
    [result] = results.tests
    shares = [m.error / m.scale for _, m in outcome.rows if m.scale > m.allowed]
    result.worst_error = max(filter(math.isfinite, shares), default=None)
    changed = (f"the unchanged program: {text}" for text in outcome[Heading.CHANGED])
    notes = [*outcome[Heading.NOTE], *outcome[Heading.NOT_COMPARED], *changed]
    if rows := list(map(_row, outcome.rows)):
        results.errors = [Errors(result.id, result.backend, result.size, rows, notes)]


def _row(row: Row) -> list[object]:
    step, measure = row
    error = measure.error if math.isfinite(measure.error) else None
    allowed = measure.allowed if math.isfinite(measure.allowed) else 0.0
    return [step, measure.kind.value, measure.title or measure.name, error, allowed]
