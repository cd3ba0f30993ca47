"""The `shardcheck` command. A subcommand is a module, described by its docstring.

Those that belong to the suites come by entry point, since the harness does not import them.
"""

import argparse
import io
import sys
from functools import partial
from importlib.metadata import entry_points, version

from shardcheck.cli import (
    backends,
    bench,
    check,
    compare,
    coverage,
    draft,
    dry_run,
    report,
    resume,
    run,
    watch,
)
from shardcheck.cli.suites import CommandError
from shardcheck.results.files import ResultsError

__all__ = ["CommandError", "main"]
_OF_SCRIPTS = (watch, compare, resume, dry_run)
"""These have torchrun's parser, which takes torch to make."""


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shardcheck", description="Distributed tests on any device.")
    parser.add_argument(
        "--version", action="version", version=f"shardcheck {version('shardcheck')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    own = (backends, run, bench, watch, compare, resume, dry_run, check, report, draft, coverage)
    modules = {module.__name__.rpartition(".")[2].replace("_", "-"): module for module in own}
    modules |= {point.name: point.load() for point in entry_points(group="shardcheck.commands")}
    for name, module in modules.items():
        about = module.__doc__ or ""
        summary = about.partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=about, allow_abbrev=False)
        command.set_defaults(module=module)
        if module not in _OF_SCRIPTS:
            module.configure(command)
    arguments = sys.argv[1:] if arguments is None else arguments
    if (chosen := modules.get(next(iter(arguments), ""))) in _OF_SCRIPTS:
        perform = partial(chosen.run, arguments[1:])  # type: ignore[union-attr]
    else:
        options, rest = parser.parse_known_args(arguments)
        if rest and options.module is not run:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.rest, perform = rest, partial(options.module.main, options)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Tests' names and reasons are in any language.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(perform())
    except (CommandError, ResultsError, OSError) as error:
        print(f"shardcheck: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
