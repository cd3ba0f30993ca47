"""Draft an expectations file from the failures in result files.

Exits with 0, or with 2 if a file cannot be read or the output is already there.

example:
  shardcheck draft results.json -o expectations.toml
"""

import argparse
import sys
from pathlib import Path

from shardcheck.cli.common import CommandError
from shardcheck.results import expectations, files, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="result files")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.toml", help="where it goes; default: print it"
    )


def main(options: argparse.Namespace) -> int:
    text = expectations.draft(map(files.read, options.files))
    if options.output is None:
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the locale.
    elif options.output.exists() and not output.is_stream(options.output):
        raise CommandError(f"{options.output} exists, and may hold your edits; name another file")
    else:
        output.write(options.output, text.encode())
    return 0
