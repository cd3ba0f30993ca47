"""Show which of PyTorch's FSDP2 tests the suites cover, by area.

Exits with 0, with 1 if one is neither covered nor excluded with a reason, and with 2 if a file
cannot be read.

example:
  shardcheck coverage results.json
"""

import argparse
import contextlib
import csv
import io
from pathlib import Path

import pytest

from shardcheck.cli.common import CommandError, suite_settings, suites_folder
from shardcheck.plugin.items import PLAN
from shardcheck.protocol.wording import table
from shardcheck.results import files

_APPLIES = ("any", "device", "vendor")


def configure(parser: argparse.ArgumentParser) -> None:
    about = "result files: also count the rows that each backend executed"
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE.json", help=about)


class Markers:
    """A pytest plugin that reads the `covers` markers."""

    def __init__(self) -> None:
        self.tests: dict[str, set[str]] = {}
        """For each upstream id, the tests that cover it."""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            for marker in item.iter_markers("covers"):
                for row in marker.args:
                    self.tests.setdefault(row, set()).add(item.stash[PLAN].id)


def main(options: argparse.Namespace) -> int:
    results = [
        result for path in options.files for result in files.read(path).tests if result.executed
    ]
    folder = suites_folder()
    markers = _read_markers(folder)
    inventory, excluded = _rows(folder / "inventory.tsv"), _rows(folder / "exclusions.tsv")
    _print_table(inventory, markers, results)
    problems = [
        f"not in the inventory: {name}" for name in {*markers.tests, *excluded} - inventory.keys()
    ]
    for name in inventory.keys() - markers.tests.keys():
        if not excluded.get(name, {}).get("reason"):
            problems.append(f"neither covered nor excluded with a reason: {name}")
    for problem in sorted(problems):
        print(problem)
    return 1 if problems else 0


def _read_markers(folder: Path) -> Markers:
    markers = Markers()
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = pytest.main(
            [*suite_settings(), str(folder), "--collect-only", "-p", "no:cacheprovider"], [markers]
        )
    if status:
        raise CommandError(f"the suites could not be collected:\n{log.getvalue()[-3000:]}")
    return markers


def _print_table(
    inventory: dict[str, dict[str, str]], markers: Markers, results: list[files.Result]
) -> None:
    executed = {
        name: {r.id for r in results if r.backend == name}
        for name in sorted({r.backend for r in results})
    }
    if len(executed) > 1:
        executed["any"] = {result.id for result in results}
    areas: dict[str, list[str]] = {}
    for name, row in inventory.items():
        if row["needs"] in _APPLIES:
            areas.setdefault(row["area"], []).append(name)
    areas["all"] = [name for names in areas.values() for name in names]
    rows = [["area", "rows", "covered", *(f"ran on {name}" for name in executed)]]
    for area, names in areas.items():
        counts = [sum(name in markers.tests for name in names)]
        counts += [
            sum(bool(markers.tests.get(n, set()) & ids) for n in names) for ids in executed.values()
        ]
        share = " ({:.0%})" if area == "all" else ""
        rows.append(
            [area, str(len(names)), *(f"{n}{share.format(n / len(names))}" for n in counts)]
        )
    print("\n".join(table(rows)))
    others = inventory.keys() - areas["all"]
    ported = len(others & markers.tests.keys())
    print(f"of {len(others)} rows for other releases of torch, {ported} are covered")


def _rows(path: Path) -> dict[str, dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return {
            row["upstream_id"]: row
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        }
