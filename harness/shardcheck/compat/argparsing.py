"""argparse cannot list a parser's arguments, or change their help, once they are added."""

import argparse
from collections.abc import Mapping


def arguments_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return list(parser._actions)


def keep_help_of(
    parser: argparse.ArgumentParser, kept: Mapping[str, tuple[str | None, str]]
) -> None:
    """Shortens a parser's help to the options in `kept`, with their metavars and texts.

    The others are still accepted.
    """
    for action in arguments_of(parser):
        if action.dest != "help":
            action.metavar, action.help = kept.get(action.dest, (None, argparse.SUPPRESS))
