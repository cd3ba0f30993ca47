"""`shardcheck report` on 100 result files of 5,000 tests, beside merely parsing them."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardcheck.results.files import Result, Run, Writer

FILES, TESTS = 100, 5000


def write_results(path: Path, number: int) -> None:
    chance, backend = random.Random(number), f"card{number % 20}"
    run = Run(complete=True)
    run.backends = [{"name": backend, "versions": {"torch": f"2.{8 + number // 20}.0"}}]
    for test in range(TESTS):
        name = f"fsdp2/test_area{test % 30}.py::test_case[{test}]"
        [outcome] = chance.choices(["passed", "skipped", "failed"], [90, 9, 1])
        reason = "" if outcome == "passed" else f"reason {test % 50}"
        run.planned.append([name, backend, 2])
        run.tests.append(Result(name, backend, 2, outcome, reason, 0.1, chance.random() / 1e6))
    Writer(path).write(run)


with tempfile.TemporaryDirectory() as folder:
    paths = [Path(folder, f"{number}.json") for number in range(FILES)]
    for number, path in enumerate(paths):
        write_results(path, number)
    began = time.perf_counter()
    for path in paths:
        json.loads(path.read_bytes())
    parsed = time.perf_counter()
    command = [sys.executable, "-m", "shardcheck", "report", *paths, f"--html={folder}/matrix.html"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    took = time.perf_counter() - parsed
print(f"merged, with the page, in {took:.1f} s: {took / (parsed - began):.1f} times parsing alone")
