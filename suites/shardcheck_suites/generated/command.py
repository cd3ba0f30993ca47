"""Look for bugs with random models, FSDP2 options, and mixtures of parallelisms.

Each new kind of failure is shrunk and printed as a test. Exits with 0, with 1 if there was one, and
with 2 if it could not run.

example:
  shardcheck fuzz --backend sim --minutes 30
"""

import argparse

from shardcheck.cli import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=float, default=5, metavar="M", help="how long to go on; default: 5"
    )
    parser.add_argument(
        "--backend", default="cpu", metavar="NAME", help="the one to run on; default: cpu"
    )
    parser.add_argument(
        "--world-size",
        type=int,
        action="append",
        metavar="N",
        help="may be repeated; default: 1 to 4",
    )
    parser.add_argument(
        "--only", choices=["fsdp2", "mixtures"], help="the kind of case; default: each in turn"
    )
    parser.add_argument(
        "--seed", type=int, default=1000, metavar="N", help="the first of the seeds; default: 1000"
    )


def main(options: argparse.Namespace) -> int:
    sizes = options.world_size or [1, 2, 3, 4]
    if min(sizes) < 1 or "," in options.backend or options.backend == "auto":
        raise CommandError("name one backend, and world sizes of 1 or more")
    from shardcheck_suites.generated import hunt  # It imports torch, which --help should not.

    try:
        found = hunt.hunt(
            options.backend, sizes, options.minutes * 60, options.seed, only=options.only
        )
        return int(found > 0)
    except hunt.CannotRun as error:
        raise CommandError(str(error)) from None
