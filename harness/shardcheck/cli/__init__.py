"""The `shardcheck` command. Each module here is one subcommand, described by its docstring."""

import argparse
import sys
from importlib.metadata import version

from shardcheck.cli import backends, check, coverage, draft, fuzz, report, run
from shardcheck.cli.suites import CommandError
from shardcheck.results.files import ResultsError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shardcheck", description="Distributed tests on any device.")
    parser.add_argument(
        "--version", action="version", version=f"shardcheck {version('shardcheck')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (backends, run, check, report, draft, fuzz, coverage):
        name, about = module.__name__.rpartition(".")[2], module.__doc__ or ""
        summary = about.partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=about, allow_abbrev=False)
        command.set_defaults(module=module)
        module.configure(command)
    options, rest = parser.parse_known_args(arguments)
    if rest and options.module is not run:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    try:
        return int(options.module.main(options))
    except (CommandError, ResultsError, OSError) as error:
        print(f"shardcheck: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
