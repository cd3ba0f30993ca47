"""Many runs merged: each test's result on each backend and torch release."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from shardcheck.protocol.wording import count
from shardcheck.results.files import (
    BAD,
    FLAKY,
    ON_HOST,
    OUTCOMES,
    Errors,
    MemoryUse,
    Result,
    Run,
    Timing,
)
from shardcheck.results.timings import slowdowns

Test = tuple[str, int]
"""An id and a world size."""
SHOWN = (OUTCOMES[0], ON_HOST, FLAKY, *OUTCOMES[1:])
# Where two machines ran one test, a failure outranks a pass, and a pass outranks a skip.
_RANK = {
    o: n
    for n, o in enumerate(
        ("not run", "skipped", ON_HOST, "passed", "xpassed", FLAKY, "xfailed", *BAD)
    )
}


class Column(NamedTuple):
    """A backend on one release of torch."""

    backend: str
    torch: str

    def __str__(self) -> str:
        return f"{self.backend}, torch {self.torch}"


def _by_release(column: Column) -> tuple[str, list[int], str]:
    """Sorts columns by the numbers of their release, since as text 2.10 would come before 2.8."""
    return column.backend, [int(n) for n in re.findall(r"\d{1,9}", column.torch)], column.torch


@cache
def _area_of(path: str, is_adopted: bool) -> str:
    """`fsdp2/training` for `fsdp2/test_training.py`. An adopted suite's folders are its areas."""
    folder, slash, file = path.rpartition("/")
    if is_adopted and folder:
        return folder
    return folder + slash + file.removeprefix("test_").removesuffix(".py")


class Matrix:
    """The results of many runs, by column and test."""

    def __init__(self, runs: Iterable[Run]) -> None:
        columns: dict[Column, dict[Test, Result]] = defaultdict(dict)
        self.hardware: dict[Column, set[str]] = defaultdict(set)
        self.unfinished = 0
        self.errors: list[Errors] = []
        self.timings: list[Timing] = []
        self.memory: list[MemoryUse] = []
        self._outcomes: dict[tuple[Column, Test], Counter[str]] = {}
        """The outcomes of each test that more than one run has."""
        self._adopted: set[str] = set()
        for run in runs:
            self._adopted.update(run.adopted)
            self.errors += run.errors
            self.timings += run.timings
            self.memory += run.memory
            self.unfinished += not run.complete
            column_of = cache(lambda backend, run=run: Column(backend, run.torch_version(backend)))
            for info in run.backends:
                columns.setdefault(column_of(info["name"]), {})
                self.hardware[column_of(info["name"])].add(str(info.get("device_name", "")))
            for result in run.results():
                column, test = columns[column_of(result.backend)], (result.id, result.size)
                if known := column.get(test):
                    seen = Counter([known.shown])
                    seen = self._outcomes.setdefault((column_of(result.backend), test), seen)
                    seen[result.shown] += 1
                if known is None or _RANK[result.shown] > _RANK[known.shown]:
                    column[test] = result
        self.columns = {column: columns[column] for column in sorted(columns, key=_by_release)}
        self.tests = sorted({test for column in columns.values() for test in column})

    def outcome(self, column: Column, test: Test) -> str:
        result = self.columns.get(column, {}).get(test)
        return result.shown if result else "not run"

    def area_of(self, test_id: str) -> str:
        path = test_id.partition("::")[0]
        return _area_of(path, path in self._adopted)

    def counts(self) -> dict[str, list[Counter[str]]]:
        """Counts the outcomes in each column, for each area and then for `all`."""
        areas: dict[str, list[Test]] = defaultdict(list)
        for test in self.tests:
            areas[self.area_of(test[0])].append(test)
        rows = {
            area: [Counter(self.outcome(column, test) for test in tests) for column in self.columns]
            for area, tests in sorted(areas.items())
        }
        totals = [
            sum((row[i] for row in rows.values()), Counter()) for i in range(len(self.columns))
        ]
        return rows | {"all": totals}

    def results(self) -> Iterator[tuple[Column, Result]]:
        for column, results in self.columns.items():
            yield from ((column, result) for result in results.values())

    def changes(self) -> list[str]:
        """The tests that ran more than once in a column, with different outcomes."""
        return [
            f"{label(self.columns[column][test])} on {column}: "
            + ", ".join(f"{outcome} in {count(number, 'run')}" for outcome, number in seen.items())
            for (column, test), seen in self._outcomes.items()
            if len(seen.keys() - {"not run", "skipped"}) > 1
        ]

    def setbacks(self, baseline: "Matrix") -> dict[str, list[str]]:
        """What ran in the baseline and does worse now. A new torch is compared with the old."""
        found: dict[str, list[str]] = defaultdict(list)
        for old, before in baseline.results():
            if not before.executed or before.outcome in BAD:
                continue
            newer = [
                c for c in self.columns if c.backend == old.backend and c not in baseline.columns
            ]
            for column in [old] if old in self.columns else newer or [old]:
                now = self.outcome(column, (before.id, before.size))
                result = self.columns.get(column, {}).get((before.id, before.size))
                is_flaky = result and result.flaky  # An expectation has allowed that.
                kind = {"skipped": "newly skipped", "not run": "no longer run"}.get(now)
                if now == ON_HOST and not before.passed_on_host:
                    kind = "no longer on the device"
                if now == FLAKY and not before.flaky:
                    kind = "newly flaky"
                if now in BAD or (
                    now == "xfailed" and before.outcome != "xfailed" and not is_flaky
                ):
                    kind = "regressions"
                if kind:
                    found[kind].append(
                        f"{label(before)} on {column}: was {before.shown}, now {now}"
                    )
        if slower := slowdowns(self.timings, baseline.timings):
            found["slower"] = list(slower.values())
        return found


def label(result: Result) -> str:
    return f"{result.id} (world size {result.size})"
