"""The `shardcheck` command. A subcommand is a module, described by its docstring.

Those that belong to the suites come by entry point, since the harness does not import them.
"""

import argparse
import errno
import io
import sys
import traceback
from functools import cache
from importlib.metadata import entry_points, version
from types import ModuleType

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
    scripts,
    watch,
)
from shardcheck.cli.common import CommandError, name_of
from shardcheck.protocol.wording import no_room
from shardcheck.results.output import ResultsError

__all__ = ["CommandError", "main"]
_OF_SCRIPTS = (watch, compare, resume, dry_run)
"""The commands that use torchrun's parser, which cannot be made without importing torch."""
_RAW = argparse.RawDescriptionHelpFormatter
_ABOUT = """Test distributed PyTorch code on any device. Each command has its own --help.

example:
  shardcheck run -m smoke"""


@cache
def commands() -> dict[str, ModuleType]:
    own = (backends, run, bench, watch, compare, resume, dry_run, check, report, draft, coverage)
    others = {point.name: point.load() for point in entry_points(group="shardcheck.commands")}
    return {name_of(module): module for module in own} | others


def parser_for(name: str) -> argparse.ArgumentParser:
    """Returns the argument parser of one command."""
    if (module := commands()[name]) in _OF_SCRIPTS:
        return scripts.parser_for(module)
    parser = argparse.ArgumentParser(
        f"shardcheck {name}", description=module.__doc__, formatter_class=_RAW, allow_abbrev=False
    )
    module.configure(parser)
    return parser


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardcheck", description=_ABOUT, formatter_class=_RAW)
    parser.add_argument(
        "--version", action="version", version=f"shardcheck {version('shardcheck')}"
    )
    listed = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in commands().items():
        listed.add_parser(name, help=(module.__doc__ or "").partition("\n")[0])
    return parser


def _run(name: str, arguments: list[str]) -> int:
    if (module := commands()[name]) in _OF_SCRIPTS:
        scripts.obey_python_exec([name, *arguments])
        return int(module.run(arguments))
    options, rest = (parser := parser_for(name)).parse_known_args(arguments)
    if rest and module is not run:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.rest = rest
    return int(module.main(options))


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if next(iter(arguments), "") not in commands():
        _main_parser().parse_args(arguments)  # It prints help, the version or an error, and exits.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Tests' names and reasons are in any language.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(arguments[0], arguments[1:])
    except (CommandError, ResultsError, OSError) as error:
        # Results have an error of their own, so all else that we write is temporary.
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        print(f"shardcheck: {no_room() if is_full else error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own exit code, 1, would blame the user's program.
        traceback.print_exc()
        print("shardcheck: not checked: the error above is a bug in shardcheck", file=sys.stderr)
        return 2
