"""argparse cannot list a parser's arguments, or change their help, once they are added."""

import argparse
from collections.abc import Mapping


def arguments_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return list(parser._actions)


def keep_help_of(
    parser: argparse.ArgumentParser, kept: Mapping[str, tuple[str | None, str]]
) -> None:
    """Those in `kept` get its metavar and text. The others are still accepted, but not shown."""
    for action in arguments_of(parser):
        if action.dest != "help":
            action.metavar, action.help = kept.get(action.dest, (None, argparse.SUPPRESS))
