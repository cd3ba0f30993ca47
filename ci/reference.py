"""Writes docs/reference.md from the parsers of the commands and of the plugin."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from shardcheck import cli
from shardcheck.compat.argparsing import arguments_of
from shardcheck.plugin import options

HEAD = """# Reference

Every option and exit code. `python ci/reference.py` writes this page from the text of `--help`.

## pytest

Each option has an ini key: `--world-backends` is `world_backends`. Write ini values as text.
The exit codes are pytest's.
[Writing tests](writing-tests.md) has the fixture and the marker.
"""
TABLE = "| argument | meaning |\n|---|---|"


def row(name: str, meaning: str) -> str:
    return f"| `{name.strip()}` | {meaning} |"


def of_plugin() -> Iterator[str]:
    for name, (metavar, default, _, about) in options.OPTIONS.items():
        yield row(
            f"{options.flag(name)} {metavar}", f"{about}; default: {default}" if default else about
        )
    for name, about in options.SWITCHES.items():
        yield row(options.flag(name), about)


def of_command(name: str) -> Iterator[str]:
    parser = cli.parser_for(name)
    about, _, example = (parser.description or "").partition("\n\nexample:\n")
    yield f"\n## shardcheck {name}\n\n{about}\n\n```sh\n{example.strip()}\n```\n\n{TABLE}"
    for action in arguments_of(parser):
        if action.help not in (None, argparse.SUPPRESS) and action.dest != "help":
            value = action.metavar or (
                " or ".join(action.choices) if action.choices else action.dest
            )
            flag = next(iter(action.option_strings), "")
            yield row(f"{flag} {'' if action.nargs == 0 else value}", action.help % vars(action))
    if parser.epilog:
        yield f"\n{parser.epilog}"


def page() -> str:
    commands = (line for name in cli.commands() for line in of_command(name))
    return "\n".join([HEAD, TABLE, *of_plugin(), *commands, ""])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "reference.md").write_text(page())
