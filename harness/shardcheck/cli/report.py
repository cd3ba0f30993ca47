"""Merge result files into a matrix of feature area by backend and torch release.

Exits with 0, with 1 if anything does worse than in the baseline or a backend executed too few
tests, and with 2 if a file cannot be read or written.

example:
  shardcheck report results/*.json --html matrix.html
"""

import argparse
import gc
from pathlib import Path

from shardcheck.cli.common import CommandError
from shardcheck.results import files, gate, output, text
from shardcheck.results.matrix import Matrix
from shardcheck.results.page import page


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="result files")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write Markdown; - prints it")
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.json",
        help="an earlier run; may be repeated",
    )
    parser.add_argument(
        "--require",
        default="",
        metavar="BACKEND=COUNT",
        help="the fewest tests that each must have executed, as in cpu=700,sim=800",
    )


def main(options: argparse.Namespace) -> int:
    if options.html:
        output.require_ours(options.html, "<title>shardcheck matrix</title>")
    if options.markdown:
        output.require_ours(options.markdown, "## shardcheck\n\n|")
    try:
        floors = gate.parse(options.require)
    except ValueError as error:
        raise CommandError(f"--require: {error}") from None
    inputs = {path.resolve() for path in (*options.files, *options.baseline)}
    for path in filter(None, (options.html, options.markdown)):
        if path.resolve() in inputs or path.suffix == ".json":
            raise CommandError(f"{path} looks like a results file; name another file to write")
    gc.disable()  # Half a million results, none of them garbage.
    try:
        matrix = Matrix(map(files.read, options.files))
        problems = dict(matrix.setbacks(Matrix(map(files.read, options.baseline))))
    finally:
        gc.enable()
    if shortfalls := gate.shortfalls(floors, (result for _, result in matrix.results())):
        problems["too few tests"] = shortfalls

    notices = problems | text.warnings(matrix) | text.diagnoses(matrix)
    sections = notices | text.failures(matrix) | text.verdicts(matrix)
    if options.markdown == Path("-"):
        print(text.markdown(matrix, sections), end="")
    else:
        print(text.terminal(matrix, sections))
        if options.markdown:
            _write(options.markdown, text.markdown(matrix, sections))
    if options.html:
        _write(options.html, page(matrix, notices))
    return int(bool(problems))


def _write(path: Path, content: str) -> None:
    output.write(path, content.encode(errors="replace"))
