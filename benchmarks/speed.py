"""The same work under each harness, and shardcheck's own costs. Run it on an idle machine.

python benchmarks/speed.py            # about 10 minutes, much of it MultiProcessTestCase
python benchmarks/speed.py --quick    # without PyTorch's two harnesses
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-pno:randomly"]
OURS = [*PYTEST, "--world-backends=cpu"]
PEERS = {"MultiProcContinuousTest": "continuous.py", "MultiProcessTestCase": "per_test.py"}
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def seconds(command: list[str], expect: str, **variables: str) -> float:
    """Whole-process wall time."""
    began = time.perf_counter()
    run = subprocess.run(
        command, cwd=HERE / "peers", env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    if expect not in run.stdout:
        sys.exit(f"{command} did not print {expect!r}:\n{run.stdout}{run.stderr}")
    return time.perf_counter() - began


def against_peers(repeats: int, quick: bool) -> None:
    rounds, peers = [], {}

    def time_rounds() -> None:
        for _ in range(repeats):
            commands = [sys.executable, "floor.py"], [*OURS, "ours.py"], [*PYTEST, "ours.py"]
            rounds.append([seconds(command, "24 passed") for command in commands])

    time_rounds()
    for name, file in {} if quick else PEERS.items():
        peers[name] = seconds([*PYTEST, file], "24 passed")  # With our plugin on, as installed.
        time_rounds()  # On both sides of each peer, since a shared machine's speed drifts.
    floor, ours, late = map(statistics.median, zip(*rounds, strict=True))
    ratios = [own / plain for plain, own, _ in rounds]
    print(f"shardcheck: {ours:.2f} s (median of {len(rounds)})")
    print(f"no harness: {floor:.2f} s; ours is {ours / floor:.2f} times that", end=" ")
    print(f"({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"with no option of ours: {late:.2f} s, {late / floor:.2f} times no harness")
    for name, peer in peers.items():
        print(f"{name}: {peer:.1f} s; ours is {peer / ours:.1f} times faster")


def costs(selection: str, expect: str, file: str = "costs.py") -> list[ElementTree.Element]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        seconds([*OURS, str(HERE / file), "-k", selection, f"--junitxml={report}"], expect)
        return list(ElementTree.parse(report).iter("testcase"))


def note(case: ElementTree.Element, name: str) -> list[float]:
    return [json.loads(p.attrib["value"]) for p in case.iter("property") if p.get("name") == name]


def own_costs() -> None:
    def per_test(name: str) -> float:
        cases = costs(name, "1001 passed", "empty.py")
        return (
            (max(note(cases[-1], "clock")) - max(note(cases[0], "clock"))) * 1000 / (len(cases) - 1)
        )

    extra = statistics.median(per_test("test_empty") - per_test("test_plain") for _ in range(3))
    print(f"an empty test on 4 ranks: {extra:.1f} ms more than a plain one")

    times = [float(case.attrib["time"]) for case in costs("test_fails", "6 failed")[1:]]
    print(f"a failure on 4 ranks, with its new pool: {statistics.median(times):.2f} s")

    cases = costs("test_verdict", "failed")
    slowest = max(cases, key=lambda case: float(case.attrib["time"]))
    print(f"the slowest verdict, with its new pool: {slowest.get('time')} s")

    cases = costs("test_size", "20 passed")
    for size in (4, 8, 16, 32):
        pools = [case for case in cases if f"ws{size}-" in case.attrib["name"]]
        took = statistics.median(float(case.attrib["time"]) for case in pools)
        memory = sum(note(pools[-1], "megabytes"))
        print(f"{size} ranks: {took / size * 1000:.0f} ms to start, {memory / size:.0f} MB, each")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    against_peers(options.repeats, options.quick)
    own_costs()
