"""Does triage name a planted fault? Runs the suites on a copy of `sim` with one fault at a time.

python ci/triage/run.py [FAULT ...]      # This is not part of CI. Logs go to build/triage.

One clean run lists the tests that meet each fault; remove build/triage to renew that. A fault's run
takes those in a seeded order, and ends at its fifth failure. The fault is found if the commonest
cause is its operator, and the reproduction fails with the fault and passes without.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardcheck.results import files
from shardcheck.results.causes import by_cause

HERE = Path(__file__).resolve().parent
LOGS = HERE.parents[1] / "build" / "triage"
REACHED = LOGS / "reached.txt"
RIGHT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", HERE]))}
RUN = [sys.executable, "-m", "shardcheck", "run", "--backend=planted", "-q", "-m", "not slow"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Two ranks first, and one case of each function before a second of any."""
    prefix = f"{os.environ['PLANTED']} "
    reaching = {line.removeprefix(prefix) for line in REACHED.read_text().splitlines()}
    items[:] = [item for item in items if item.nodeid in reaching]
    random.Random(0).shuffle(items)
    turns: dict[str, list[pytest.Item]] = {}
    order = {}
    for item in items:
        turns.setdefault(function := item.nodeid.partition("[")[0], []).append(item)
        order[item] = "-ws2" not in item.name, len(turns[function])
    items.sort(key=order.__getitem__)


def attempt(name: str, operator: str, failures: int) -> str:
    if f"\n{name} " not in f"\n{REACHED.read_text()}":
        print(f"{name:24}unnoticed", flush=True)
        return "unnoticed"
    (folder := LOGS / name).mkdir(parents=True, exist_ok=True)
    (results := folder / "results.json").unlink(missing_ok=True)
    wrong, began = RIGHT | {"PLANTED": name}, time.monotonic()
    command = [*RUN, "-p", "run", f"--maxfail={failures}", f"--world-results={results}"]
    with (folder / "log").open("w") as log:
        subprocess.run(command, cwd=folder, env=wrong, stdout=log, stderr=log)
    causes = by_cause(files.read(results).tests if results.exists() else ())
    top, tests = next(iter(causes.items()), ("", []))
    verdict = "found" if top.startswith(f"`{operator}` ") else "MISSED" if top else "unnoticed"
    if verdict == "found":
        path = re.search(r"reproduction: (.*)", tests[0].detail)
        codes = [
            path
            and subprocess.run(
                [sys.executable, path[1]], env=variables, capture_output=True
            ).returncode
            for variables in (wrong, RIGHT)
        ]
        verdict = "found" if codes[0] and codes[1] == 0 else "NO REPRODUCTION"
    print(f"{name:24}{verdict:16}{time.monotonic() - began:4.0f} s  {top[:90]}", flush=True)
    return verdict


def main() -> None:
    sys.path.insert(0, str(HERE / "site"))
    from planted_faults import FAULTS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAULTS))
    parser.add_argument("--failures", type=int, default=5, help="after which a run ends; 0 for all")
    options = parser.parse_args()
    if not REACHED.exists():
        LOGS.mkdir(parents=True, exist_ok=True)
        noting = RIGHT | {"PLANTED_LOG": str(draft := REACHED.with_suffix(".draft"))}
        subprocess.run([*RUN, "-n", "2"], cwd=LOGS, env=noting, check=True)
        draft.replace(REACHED)
    operators = [FAULTS[n].blamed or FAULTS[n].op.rpartition(".")[0] for n in options.names]
    with ThreadPoolExecutor(2) as pool:
        limits = [options.failures] * len(operators)
        verdicts = list(pool.map(attempt, options.names, operators, limits))
    unnoticed = verdicts.count("unnoticed")
    print(f"{verdicts.count('found')} found of the {len(verdicts) - unnoticed} that failed a test")
    print(f"no test noticed {unnoticed} of {len(verdicts)}")


if __name__ == "__main__":
    main()
