"""Runs drawn cases for as long as asked, and shrinks each new kind of failure."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from shardcheck_suites.generated import cases as units
from shardcheck_suites.generated import mixtures
from shardcheck_suites.generated.known import known_bug_in

Case = units.Case | mixtures.Mixed
DRAWS = {"fsdp2": units.draw, "mixtures": mixtures.draw}
_DRAWN = "generated/test_generated.py"
_TEST = """\
import pytest

from shardcheck_suites.generated.cases import Case, Layer
from shardcheck_suites.generated.mixtures import Mixed
from shardcheck_suites.generated.running import run_case
from shardcheck_suites.support.layouts import Layout


@pytest.mark.world(size={case.size})
def test_found(world):
    run_case(world, {case!r})
"""


class CannotRun(Exception):
    pass


def hunt(
    backend: str,
    sizes: list[int],
    seconds: float,
    first_seed: int,
    batch: int = 20,
    only: str | None = None,
) -> int:
    """Returns the number of new kinds of failure."""
    began, seeds = time.monotonic(), itertools.count(first_seed)
    tally, kinds = Counter[str](), set[str]()
    while (left := seconds - (time.monotonic() - began)) > 0 or not tally:
        drawn = [
            DRAWS[only or list(DRAWS)[seed // len(sizes) % 2]](seed, sizes[seed % len(sizes)])
            for seed in itertools.islice(seeds, batch)
        ]
        tally.update(f"set aside for {bug}" for bug in map(known_bug_in, drawn) if bug)
        cases = [case for case in drawn if not known_bug_in(case)]
        started = time.monotonic()
        outcomes = _run(backend, cases)
        pace = (time.monotonic() - started) / batch
        batch = max(10, min(300, int((left - pace * batch) / pace)))
        for case, (outcome, reason) in outcomes.items():
            tally[outcome] += 1
            if outcome in ("failed", "error") and (kind := _kind(reason)) not in kinds:
                kinds.add(kind)
                print(f"\nfound: {reason}\nin {case!r}\nshrinking it", flush=True)
                print(_TEST.format(case=_shrink(backend, case, kind)), flush=True)
        counts = ", ".join(f"{number} {what}" for what, number in tally.most_common())
        print(f"{(time.monotonic() - began) / 60:.1f} min: {counts}", flush=True)
    if not tally["passed"] + tally["failed"]:
        raise CannotRun(f"no case was executed on {backend}")
    return len(kinds)


def _kind(reason: str) -> str:
    """The message, less what differs between two cases with one cause."""
    message = reason.partition(": ")[2] or reason
    return re.sub(r"blocks\.\S+|head\.\S+|\d[\w.]*|\[.*\]|\(.*\)", "", message)[:90]


def _shrink(backend: str, case: Case, kind: str) -> Case:
    """Take the first simplification that still fails alike, until there is none."""
    passed = 0
    while True:
        simpler = [
            other for other in case.simpler() if other.is_valid() and not known_bug_in(other)
        ]
        simpler = simpler[passed:] + simpler[:passed]  # What just failed to help goes last.
        outcomes = _run(backend, simpler, "--maxfail=2") if simpler else {}
        alike = [
            other for other, (_, reason) in outcomes.items() if reason and _kind(reason) == kind
        ]
        if not alike:
            return case
        passed = (passed + simpler.index(alike[0])) % len(simpler)
        case = alike[0]


def _run(backend: str, cases: list[Case], *options: str) -> dict[Case, tuple[str, str]]:
    if not cases:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        listing, results = Path(folder, "cases.json"), Path(folder, "results.json")
        listing.write_text(json.dumps([asdict(case) for case in cases]))
        command = [sys.executable, "-m", "shardcheck", "run", _DRAWN, "--backend", backend]
        run = subprocess.run(
            [*command, "-p", "no:cacheprovider", f"--world-results={results}", *options],
            env={**os.environ, "SHARDCHECK_CASES": str(listing)},
            capture_output=True,
            text=True,
        )
        if run.returncode not in (0, 1):
            raise CannotRun(run.stderr.strip() or run.stdout)
        tests = json.loads(results.read_text())["tests"]
    return {
        cases[int(test["id"].rpartition("[")[2][:-1])]: (test["outcome"], test["reason"])
        for test in tests
    }
