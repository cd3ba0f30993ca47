"""Check that a training script, started again on its checkpoint, goes on where it stopped.

It runs the script to a save and a few steps on, starts it again on the files as they were after
that save, and compares. No file is changed. Exits with 0 if it resumes, 1 if state was lost, and 2
if it could not be checked.

example:
  shardcheck resume --resume-args "--resume {checkpoint}" train.py --save-every 10
"""

import argparse
import sys
from datetime import datetime, timezone

from shardcheck.cli import scripts
from shardcheck.protocol.capabilities import backend_for


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_check_options(parser)
    add, number = parser.add_argument, scripts.positive
    about = "added to the script's arguments as it resumes; {checkpoint} is the path that it saved"
    add("--resume-args", metavar='"..."', help=about)
    add("--resume-size", type=number, metavar="N", help="resume on this many ranks")
    add("--exact", action="store_true", help="fail if the random state is not restored")
    add("--interrupt", action="store_true", help="also kill it in a later save, and resume again")
    add(
        "--steps",
        type=number,
        default=3,
        metavar="K",
        help="steps to compare after the save; default: 3",
    )
    about = "give up if it has not saved after so many steps; default: 500"
    add("--save-within", type=number, default=500, metavar="STEPS", help=about)
    scripts.add_protection_options(parser, "resume")


def run(arguments: list[str]) -> int:
    started = datetime.now(timezone.utc)
    with (
        scripts.serving("shardcheck.protocol.resume") as (server, _),
        scripts.ended_by_signals(),
    ):
        given = scripts.joined(arguments, "--resume-args")
        options = scripts.parse(given, sys.modules[__name__])
        request, writer = scripts.request_of(options), scripts.writer_of(options)
        words = scripts.words_of("--resume-args", options.resume_args)
        [backend] = scripts.backends_of(server, options.backend)
        size = options.resume_size and scripts.size_on(backend, options.resume_size)
        scripts.keep_to_this_machine(options, backend)
        streams: list[int | str] = [scripts.saved_input(server.scratch), "", ""]
        with scripts.launching(server, streams, options, backend, request) as launcher:
            from shardcheck.resume.runs import ResumeRuns

            limits = options.steps, options.save_within
            switches = options.exact, options.interrupt
            runs = ResumeRuns(
                launcher,
                request,
                backend,
                words,
                size,
                *limits,
                *switches,
                say=scripts.show_progress,
            )
            outcome = runs.check()
    status, backend = scripts.conclude(outcome), backend_for(backend, runs.size)
    result = scripts.result_of("resume", request, backend, runs.size, outcome)
    writer.write(scripts.results_of(result, backend, started))
    return status
