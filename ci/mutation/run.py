"""Do the suites notice faults in torch? Loads one at a time on the ranks, and lists the survivors.

python ci/mutation/run.py                # a seeded sample of 200 faults on FSDP2's reachable lines
python ci/mutation/run.py --others       # the same for all the other suites' parts of torch
python ci/mutation/run.py --waits        # each of FSDP2's waits, removed in turn
"""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import fault_plugin
import faults
import pytest
from faults import Fault

ROOT = Path(__file__).parents[2]
SUITES = "suites/shardcheck_suites"


def arguments(backend: str) -> list[str]:
    return [
        "-p",
        "fault_plugin",
        "-p",
        "no:cacheprovider",
        "-m",
        "not slow",
        "--world-backends",
        backend,
    ]


def tests_by_line(
    work: Path, backend: str, suites: list[str], fresh: list[str]
) -> dict[str, set[str]]:
    """From one run with no fault, which must be green. It is kept for later runs."""
    folder = work / "lines"
    if fresh or not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "pytest", "-q", *arguments(backend), *(fresh or suites)]
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), fault_plugin.LINES: str(folder)}
        if subprocess.run(command, env=os.environ | variables).returncode:
            sys.exit(f"the suites fail with no fault; fix them and remove {folder}")
    reached = defaultdict(set)
    for log in folder.iterdir():
        for test, lines in map(json.loads, log.read_text().splitlines()):
            for line in lines:
                reached[line].add(test)
    return reached


def most_varied_first(tests: set[str], lines_of: dict[str, set[str]], most: int) -> list[str]:
    """One case of each function before a second of any, and among those, new lines first."""
    rarity = Counter(line for test in tests for line in lines_of[test])
    by_function = defaultdict(list)
    for test in sorted(tests, key=lambda t: (-sum(1 / rarity[line] for line in lines_of[t]), t)):
        by_function[test.partition("[")[0]].append(test)
    ranked = [
        (turn, place, test)
        for place, cases in enumerate(by_function.values())
        for turn, test in enumerate(cases)
    ]
    return [test for *_, test in sorted(ranked)][: most or None]


class Trial:
    """Replaces pytest's loop, so that one fork server and its warm pools serve every fault."""

    def __init__(self, chosen: dict[Fault, list[str]], work: Path) -> None:
        self._chosen, self._log = chosen, work / "killed.jsonl"
        self._order = work / f"fault-{os.getpid()}.json"
        self._failed = False
        self.killed = 0
        os.environ[fault_plugin.ORDER] = str(self._order)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        known = (
            dict(map(json.loads, self._log.read_text().splitlines())) if self._log.exists() else {}
        )
        for fault, tests in self._chosen.items():
            key = f"{fault.index} {fault}"
            by = known.get(key) or self._killer(
                fault, [items[test] for test in tests if test in items]
            )
            if by and key not in known:
                with self._log.open("a") as log:
                    log.write(json.dumps([key, by]) + "\n")
            self.killed += bool(by)
            outcome = "killed" if by else f"SURVIVED {len(tests)} tests:" if tests else "UNREACHED"
            print(
                f"{outcome} {fault}" + (f"\n    by {by}" if by else ""),
                file=sys.__stdout__,
                flush=True,
            )
        self._order.unlink(missing_ok=True)
        return True

    def _killer(self, fault: Fault, items: list[pytest.Item]) -> str | None:
        # Two ranks first: they are the cheapest to replace, and most faults are gross.
        for item in sorted(
            items, key=lambda item: abs(int(re.findall(r"-ws(\d+)", item.name)[0]) - 2.1)
        ):
            if self._fails(item, fault):
                if self._fails(item, None):
                    sys.exit(f"{item.nodeid} fails with no fault, after {fault}")
                return item.nodeid.rpartition("/")[2]
        return None

    def _fails(self, item: pytest.Item, fault: Fault | None) -> bool:
        self._order.write_text(json.dumps(fault and asdict(fault)))
        self._failed = False
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return self._failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sample", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--others", action="store_true")
    parser.add_argument("--waits", action="store_true")
    parser.add_argument("--backend", default="sim", help="sim also runs what needs a device")
    parser.add_argument("--most", type=int, default=0, help="run at most so many tests for a fault")
    parser.add_argument(
        "--rescan", nargs="+", default=[], metavar="TEST", help="tests that are new"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("build/mutation"), help="kills are kept here"
    )
    options = parser.parse_args()
    parts = [part for part in faults.PARTS if (part != "fsdp2") == options.others]
    suites = [f"{SUITES}/{part}" for part in parts]
    work = options.work.resolve() / ("others" if options.others else "fsdp2")
    os.chdir(ROOT)

    reached = tests_by_line(work, options.backend, suites, options.rescan)
    lines_of = defaultdict(set)
    for line, tests in reached.items():
        for test in tests:
            lines_of[test].add(line)
    chosen = faults.waits()
    if not options.waits:
        every = (fault for part in parts for fault in faults.all_faults(part))
        reachable = [fault for fault in every if f"{fault.file}:{fault.line}" in reached]
        random.Random(options.seed).shuffle(reachable)
        chosen = reachable[: options.sample]
        print(f"{len(chosen)} of the {len(reachable)} faults on reachable lines")

    def tests_for(fault: Fault) -> list[str]:
        tests = reached[f"{fault.file}:{fault.line}"]
        if options.waits:
            tests = {test for test in tests if "test_streams.py" in test} or tests
        tests = {test for test in tests if test.startswith(f"{SUITES}/{fault.part}/")} or tests
        return most_varied_first(tests, lines_of, options.most)

    trial = Trial({fault: tests_for(fault) for fault in chosen}, work)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        status = pytest.main(
            [
                *suites,
                *arguments(options.backend),
                "--capture=sys",
                "--tb=no",
                "--world-timeout=20",
            ],
            [trial],
        )
    if status not in (0, 1):
        sys.exit(f"pytest stopped: {status!r}")
    print(f"{trial.killed} of {len(chosen)} killed ({trial.killed / len(chosen):.1%})")


if __name__ == "__main__":
    main()
