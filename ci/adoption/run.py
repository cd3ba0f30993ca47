"""Run other projects' tests, unchanged, with --world-adopt. This is not part of CI.

python ci/adoption/run.py pytorch              # downloads torch 2.8 and its tests
python ci/adoption/run.py PROJECT CHECKOUT     # one of projects.toml, where its requirements are

With --plain the same tests run without shardcheck, and with --bug in a copy that has a bug planted.
Other arguments go to pytest. The results are written to build/adoption.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import tomllib

from shardcheck.results import files

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORK = ROOT / "build" / "adoption"
SEED = 0
PROJECTS = tomllib.loads((HERE / "projects.toml").read_text())
PYTORCH_BUILD = "pytorch=2.8.0=cpu_generic_py311_h63106fc_0"
"""The one build on conda-forge that carries PyTorch's test tree."""
PYTORCH_FOLDERS = [
    f"distributed/{name}"
    for name in ("_composable/fsdp", "tensor", "checkpoint", "pipelining", "fsdp")
] + ["distributed/test_device_mesh.py"]
OPERATOR_DATABASE = "--ignore=distributed/tensor/test_dtensor_ops.py"
WORLD = re.compile(r"\[[\w:]+-ws\d+\]|(?<=\[)[\w:]+-ws\d+-")


@dataclass
class Suite:
    """Where a project's tests are, and how many of them run."""

    checkout: Path
    tests: list[str]
    python: Path = Path(sys.executable)
    folder: str = "."
    source: str = "."
    backend: str = "sim"
    options: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    containing: str = ""
    select: str = ""
    sample: int = 0
    bug: list[str] = field(default_factory=list)

    def pytest(self, *arguments: str) -> list[str]:
        own = ["--rootdir=.", "-p", "no:cacheprovider", "-p", "no:randomly", "--color=no"]
        return [str(self.python), "-m", "pytest", *own, *arguments]

    def adopting(self, *arguments: str) -> list[str]:
        return self.pytest(
            "--world-adopt", "--world-backends", self.backend, *self.options, *arguments
        )

    def run(self, command: list[str], **options: object) -> subprocess.CompletedProcess[str]:
        paths = [HERE, self.checkout / self.source, *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
        own["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        variables = os.environ | own | self.variables
        return subprocess.run(command, cwd=self.checkout / self.folder, env=variables, **options)


def pytorch() -> Suite:
    environment, folder = WORK / "torch-2.8", WORK / "pytorch"
    python = environment / "bin" / "python"
    if not folder.exists():
        create = ["micromamba", "create", "-y", "-q", "-p", environment, "-c", "conda-forge"]
        subprocess.run([*create, PYTORCH_BUILD, "pip"], check=True)
        # The tree's conftest.py has a hook that pytest 9 refuses.
        needs = ["pytest<9", "pytest-xdist", "safetensors", "zstandard"]
        subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT, *needs], check=True)
        [record] = (environment / "conda-meta").glob("pytorch-2.8*.json")
        unpacked = json.loads(record.read_text())["extracted_package_dir"]
        shutil.copytree(Path(unpacked, "info", "test", "test"), folder)
    variables = {"CONDA_PREFIX": str(environment)}  # This build's Inductor reads it.
    return Suite(folder, [*PYTORCH_FOLDERS, OPERATOR_DATABASE], python, variables=variables)


def chosen(suite: Suite, plan: Path) -> list[str]:
    paths, folder = suite.tests, suite.checkout / suite.folder
    if suite.containing:
        found = (file for path in paths for file in sorted((folder / path).rglob("test_*.py")))
        paths = [str(file) for file in found if suite.containing in file.read_text()]
    plan.unlink(missing_ok=True)
    listing = ["--collect-only", "-m", suite.select, "-p", "list_tests", f"--list-to={plan}"]
    listing.append("--continue-on-collection-errors")
    output = suite.run(suite.adopting(*paths, *listing), stdout=subprocess.PIPE, text=True).stdout
    plan.with_suffix(".log").write_text(output)
    for line in re.findall(r"^ERROR .*", output, flags=re.MULTILINE):
        print(f"left out: {line}", flush=True)
    tests = list(filter(WORLD.search, plan.read_text().splitlines()))
    if 0 < suite.sample < len(tests):
        print(f"a sample of {suite.sample} of {len(tests)}", flush=True)
        sample = set(random.Random(SEED).sample(sorted(tests), suite.sample))
        return [test for test in tests if test in sample]
    return tests


def plant(suite: Suite, copy: Path) -> None:
    suite.checkout = shutil.copytree(suite.checkout, copy, symlinks=True)
    name, right, wrong = suite.bug
    if right not in (text := (copy / name).read_text()):
        sys.exit(f"{name} does not have {right!r}; check out the commit in projects.toml")
    (copy / name).write_text(text.replace(right, wrong))


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("project", choices=["pytorch", *PROJECTS])
    name = parser.parse_args(sys.argv[1:2]).project
    if name != "pytorch":
        parser.add_argument("checkout", type=Path)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--bug", action="store_true", help="on the tests that passed last time")
    options, others = parser.parse_known_args()
    WORK.mkdir(parents=True, exist_ok=True)
    suite = pytorch() if name == "pytorch" else Suite(options.checkout.resolve(), **PROJECTS[name])
    plan, results = WORK / f"{name}.txt", WORK / f"{name}.json"

    if options.bug:
        passed = {test.id for test in files.read(results).tests if test.outcome == "passed"}
        tests = [test for test in plan.read_text().splitlines() if WORLD.sub("", test) in passed]
        with tempfile.TemporaryDirectory() as folder:  # Away from our own pytest settings.
            plant(suite, Path(folder, name))
            return suite.run(suite.adopting(*tests, "-q", "-x", *others)).returncode
    if options.plain:
        tests = [WORLD.sub("", test) for test in plan.read_text().splitlines()]
        paths = dict.fromkeys(test.partition("::")[0] for test in tests)
        (wanted := WORK / f"{name}-plain.txt").write_text("\n".join(tests))
        keep = ["-p", "list_tests", f"--keep={wanted}", "--continue-on-collection-errors"]
        return suite.run(suite.pytest(*paths, *keep, "-q", *others)).returncode

    if not (tests := chosen(suite, plan)):
        sys.exit(f"no test was collected; see {plan.with_suffix('.log')}")
    plan.write_text("\n".join(tests))
    if (expectations := HERE / f"{name}.toml").exists():
        others.append(f"--world-expectations={expectations}")
    status = suite.run(suite.adopting(f"@{plan}", f"--world-results={results}", "-q", *others))
    ends = ("on the host" if t.passed_on_host else t.outcome for t in files.read(results).tests)
    print(f"{name}: {dict(Counter(ends))}")
    return status.returncode


if __name__ == "__main__":
    sys.exit(main())
