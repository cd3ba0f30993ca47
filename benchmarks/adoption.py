"""PyTorch 2.8's tests on the CPU, under their own harness and adopted: verdicts and time.

python benchmarks/adoption.py [TESTS]     # 60 by default; about 20 minutes, nearly all theirs

The sample is drawn from the tests that start processes, and that their harness does not skip.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "ci" / "adoption"))
import run

SUITE = run.pytorch()
SUITE.backend = "cpu"
WITHOUT_US = ["-p", "no:shardcheck"]


def listed(*options):
    path = run.WORK / "listed.txt"
    plugin = ["-p", "list_tests", f"--list-to={path}", *options]
    command = SUITE.pytest(*WITHOUT_US, *SUITE.tests, "--collect-only", *plugin)
    SUITE.run(command, stdout=subprocess.PIPE)
    return path.read_text().splitlines()


def measure(command, tests):
    """The wall time, and each test's outcome and time, by file, class and name."""
    report, began = run.WORK / "junit.xml", time.monotonic()
    arguments = [*tests, f"--junitxml={report}", "-o", "junit_family=xunit1"]
    SUITE.run(command(*arguments), stdout=subprocess.PIPE)
    seconds, found = time.monotonic() - began, {}
    for case in ElementTree.parse(report).iter("testcase"):
        kinds = [child.get("type") if child.tag == "skipped" else "failed" for child in case]
        outcome = {"pytest.skip": "skipped", "pytest.xfail": "xfailed"}.get(
            kinds[0] if kinds else None, "failed" if kinds else "passed"
        )
        key = f"{case.get('classname')}::{case.get('name').partition('[')[0]}"
        found[key] = outcome, float(case.get("time"))
    return seconds, found


def key_of(test):
    path, cls, name = test.split("::")
    return f"{path.removesuffix('.py').replace('/', '.')}.{cls}::{name}"


def theirs(candidates, wanted):
    """Run them in batches until enough have not been skipped. Skips count for no time."""
    outcomes, seconds = {}, 0.0
    while missing := wanted - len(outcomes):
        batch, candidates = sorted(candidates[:missing]), candidates[missing:]
        wall, found = measure(lambda *arguments: SUITE.pytest(*WITHOUT_US, *arguments), batch)
        ran = {test: found[key_of(test)] for test in batch if found[key_of(test)][0] != "skipped"}
        start_up = 0 if outcomes else wall - sum(time for _, time in found.values())
        seconds += start_up + sum(time for _, time in ran.values())
        outcomes |= {test: outcome for test, (outcome, _) in ran.items()}
    return seconds, outcomes


def main(wanted):
    for title, tests in (
        ("collected", listed()),
        ("not skipped at sight", listed("--list-host-only")),
    ):
        print(
            f"{title} without us:",
            dict(Counter(test.split("/")[1].split(":")[0] for test in tests)),
        )
    # A class that is instantiated for a device has another name when it is adopted.
    tests = sorted(
        t for t in listed("--list-host-only", "--list-spawning-only") if "CPU::" not in t
    )
    random.Random(run.SEED).shuffle(tests)
    their_seconds, their_outcomes = theirs(tests, wanted)
    (run.WORK / "sample.txt").write_text("\n".join(sorted(their_outcomes)))
    our_seconds, ours = measure(SUITE.adopting, sorted(their_outcomes))

    print("their harness:", dict(Counter(their_outcomes.values())), f"in {their_seconds:.0f} s")
    print(
        "adopted:",
        dict(Counter(outcome for outcome, _ in ours.values())),
        f"in {our_seconds:.0f} s",
    )
    print(f"{their_seconds / our_seconds:.1f} times faster")
    for test, outcome in their_outcomes.items():
        if (own := ours[key_of(test)][0]) != outcome:
            print(f"differs: {test} {outcome} there, and {own} here")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 60)
