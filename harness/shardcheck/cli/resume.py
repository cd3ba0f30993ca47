"""Check that a training script, started again on its checkpoint, goes on where it stopped.

It runs the script to a save and a few steps on, starts it again on the files as they were after
that save, and compares. It does the same for a save in a later epoch.
No file is changed. Exits with 0 if it resumes, 1 if state was lost, and 2
if it could not be checked.

example:
  shardcheck resume --resume-args "--resume {checkpoint}" train.py --save-every 10
"""

import argparse
import math
import sys

from shardcheck.cli import scripts
from shardcheck.protocol.scripts import RunConfig
from shardcheck.protocol.whole_job import WholeJob


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_check_options(parser)
    add, number = parser.add_argument, scripts.positive
    about = "added as it resumes; {checkpoint} is the path that it saved, and {step} its step"
    add("--resume-args", metavar='"..."', help=about)
    add("--resume-size", type=number, metavar="N", help="resume on this many ranks")
    add("--exact", action="store_true", help="fail if the random state is not restored")
    add("--interrupt", action="store_true", help="also kill it in a later save, and resume again")
    scripts.add_length_options(parser, "steps to compare after a save; default: 3")
    about = "give up if it has not saved after so many steps; default: only at the budget's end"
    add("--save-within", type=number, default=math.inf, metavar="STEPS", help=about)
    scripts.add_protection_options(parser, "resume")


def run(arguments: list[str]) -> int:
    from shardcheck.resume import main

    given = scripts.joined(arguments, "--resume-args")
    with scripts.checking(given, sys.modules[__name__], main) as check:
        options, request = check.options, check.request
        words = scripts.words_of("--resume-args", options.resume_args)
        [backend] = scripts.backends_of(check.server, options.backend)
        size = options.resume_size and scripts.size_on(backend, options.resume_size)
        driver = check.driver(backend)
        from shardcheck.resume.runs import ResumeRuns

        side = RunConfig(backend, driver.launcher.node.size, request.arguments)
        request.whole_job = WholeJob(options.budget, steps := request.steps or 0)
        limits = steps, options.save_within, options.exact, options.interrupt
        outcome = (runs := ResumeRuns(driver, request, side, words, size, *limits)).check()
    check.writer.write(check.results(outcome, runs.side))
    return outcome.status.exit_code
