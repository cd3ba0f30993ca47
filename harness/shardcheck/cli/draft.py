"""Draft an expectations file from the failures in result files."""

import argparse
import sys
from pathlib import Path

from shardcheck.cli.suites import CommandError
from shardcheck.results import expectations, files


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.toml", help="default: print it")


def main(options: argparse.Namespace) -> int:
    text = expectations.draft(map(files.read, options.files))
    if options.output is None:
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the locale.
    elif options.output.exists():
        raise CommandError(f"{options.output} exists, and may hold your edits; name another file")
    else:
        options.output.write_text(text, encoding="utf-8")
    return 0
