"""The `shardcheck` command. A subcommand is a module, described by its docstring.

Those that belong to the suites come by entry point, since the harness does not import them.
"""

import argparse
import io
import sys
from importlib.metadata import entry_points, version

from shardcheck.cli import backends, check, compare, coverage, draft, report, run, watch
from shardcheck.cli.suites import CommandError
from shardcheck.results.files import ResultsError

__all__ = ["CommandError", "main"]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shardcheck", description="Distributed tests on any device.")
    parser.add_argument(
        "--version", action="version", version=f"shardcheck {version('shardcheck')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    own = (backends, run, watch, compare, check, report, draft, coverage)
    modules = {module.__name__.rpartition(".")[2]: module for module in own}
    modules |= {point.name: point.load() for point in entry_points(group="shardcheck.commands")}
    for name, module in modules.items():
        about = module.__doc__ or ""
        summary = about.partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=about, allow_abbrev=False)
        command.set_defaults(module=module)
        module.configure(command)
    options, rest = parser.parse_known_args(
        _joined(sys.argv[1:] if arguments is None else arguments)
    )
    if rest and options.module is not run:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    if isinstance(sys.stdout, io.TextIOWrapper):  # Tests' names and reasons are in any language.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.module.main(options))
    except (CommandError, ResultsError, OSError) as error:
        print(f"shardcheck: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _joined(arguments: list[str]) -> list[str]:
    """argparse would take the value in `--reference-args --fast` for an option."""
    if arguments[:1] != ["compare"] or "--reference-args" not in arguments[:-1]:
        return arguments
    at = arguments.index("--reference-args")
    return [*arguments[:at], "=".join(arguments[at : at + 2]), *arguments[at + 2 :]]
