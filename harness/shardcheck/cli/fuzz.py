"""Hunt for bugs with drawn models, wrappings and call sequences.

Each new kind of failure is shrunk and printed as a test. Exits with 1 if there was one.
"""

import argparse
from importlib import import_module

from shardcheck.cli.suites import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=5, help="how long (default: 5)")
    parser.add_argument("--backend", default="cpu", help="default: cpu")
    parser.add_argument(
        "--world-size", type=int, action="append", metavar="N", help="default: 1 to 4"
    )
    parser.add_argument(
        "--seed", type=int, default=1000, help="the first of the seeds (default: 1000)"
    )


def main(options: argparse.Namespace) -> int:
    sizes = options.world_size or [1, 2, 3, 4]
    if min(sizes) < 1 or "," in options.backend or options.backend == "auto":
        raise CommandError("name one backend, and world sizes of 1 or more")
    hunting = import_module("shardcheck_suites.generated.hunt")
    try:
        return int(hunting.hunt(options.backend, sizes, options.minutes * 60, options.seed) > 0)
    except hunting.CannotRun as error:
        raise CommandError(str(error)) from None
