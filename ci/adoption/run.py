"""Run other projects' tests, unchanged, with --world-adopt. This is not part of CI.

python ci/adoption/run.py pytorch                 # downloads torch 2.8 and its tests
python ci/adoption/run.py torchtitan CHECKOUT     # where its requirements and triton are installed
python ci/adoption/run.py deepspeed CHECKOUT      # where deepspeed and pytest<8.4 are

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
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORK = ROOT / "build" / "adoption"
SEED = 0
PYTORCH_BUILD = "pytorch=2.8.0=cpu_generic_py311_h63106fc_0"
"""The one build on conda-forge that carries PyTorch's test tree."""
PYTORCH_FOLDERS = [
    f"distributed/{name}"
    for name in ("_composable/fsdp", "tensor", "checkpoint", "pipelining", "fsdp")
] + ["distributed/test_device_mesh.py"]
OPERATOR_DATABASE = "--ignore=distributed/tensor/test_dtensor_ops.py"


@dataclass
class Suite:
    """Where a project's tests are, and how many of them run."""

    python: Path
    folder: Path
    arguments: list[str]
    backend: str
    samples: dict[str, int] = field(default_factory=dict)
    """For each folder that is too slow to run whole, the size of its sample."""

    def pytest(self, *arguments: str) -> list[str]:
        own = ["--rootdir=.", "-p", "no:cacheprovider", "-p", "no:randomly"]
        return [str(self.python), "-m", "pytest", *own, *arguments]

    def adopting(self, *arguments: str) -> list[str]:
        return self.pytest("--world-adopt", "--world-backends", self.backend, *arguments)


def pytorch() -> Suite:
    environment, folder = WORK / "torch-2.8", WORK / "pytorch"
    python = environment / "bin" / "python"
    if not folder.exists():
        create = ["micromamba", "create", "-y", "-q", "-p", environment, "-c", "conda-forge"]
        subprocess.run([*create, PYTORCH_BUILD, "pip"], check=True)
        # The tree's conftest.py has a hook that pytest 9 refuses.
        needs = ["pytest<9", "safetensors", "zstandard"]
        subprocess.run([python, "-m", "pip", "install", "-q", "-e", ROOT, *needs], check=True)
        [record] = (environment / "conda-meta").glob("pytorch-2.8*.json")
        unpacked = json.loads(record.read_text())["extracted_package_dir"]
        shutil.copytree(Path(unpacked, "info", "test", "test"), folder)
    os.environ["CONDA_PREFIX"] = str(environment)  # This build's Inductor reads it.
    return Suite(python, folder, [*PYTORCH_FOLDERS, OPERATOR_DATABASE], "sim")


def torchtitan(checkout: Path) -> Suite:
    files = sorted((checkout / "tests" / "unit_tests").rglob("test_*.py"))
    distributed = [path for path in files if "torch.testing._internal" in path.read_text()]
    paths = [str(path.relative_to(checkout)) for path in distributed]
    return Suite(Path(sys.executable), checkout, paths, "sim")


def deepspeed(checkout: Path) -> Suite:
    arguments = ["unit", "--continue-on-collection-errors"]  # Some files need its other extras.
    return Suite(Path(sys.executable), checkout / "tests", arguments, "cpu", {"unit/": 30})


CHECKOUTS = {"torchtitan": torchtitan, "deepspeed": deepspeed}


def adopted_tests(suite: Suite) -> list[str]:
    command = suite.adopting(*suite.arguments, "--collect-only")
    plan = WORK / "plan.txt"
    plugin = ["-p", "list_tests", f"--list-to={plan}"]
    listing = subprocess.run(
        [*command, *plugin], cwd=suite.folder, env=with_plugin(), stdout=subprocess.PIPE, text=True
    )
    for line in re.findall(r"^ERROR .*", listing.stdout, flags=re.MULTILINE):
        print(f"left out: {line}", flush=True)
    return [test for test in plan.read_text().splitlines() if re.search(r"-ws\d+[-\]]", test)]


def with_plugin() -> dict[str, str]:
    paths = filter(None, [str(HERE), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def chosen(suite: Suite) -> list[str]:
    tests = adopted_tests(suite)
    left_out: set[str] = set()
    for folder, size in suite.samples.items():
        own = sorted(test for test in tests if test.startswith(folder))
        print(f"{folder}: a sample of {size} of {len(own)}", flush=True)
        left_out |= set(own) - set(random.Random(SEED).sample(own, size))
    return [test for test in tests if test not in left_out]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("project", choices=["pytorch", *CHECKOUTS])
    name = parser.parse_args(sys.argv[1:2]).project
    if name != "pytorch":
        parser.add_argument("checkout", type=Path)
    options, others = parser.parse_known_args()
    WORK.mkdir(parents=True, exist_ok=True)
    suite = pytorch() if name == "pytorch" else CHECKOUTS[name](options.checkout.resolve())

    tests, results = WORK / f"{name}.txt", WORK / f"{name}.json"
    tests.write_text("\n".join(chosen(suite)))
    if (expectations := HERE / f"{name}.toml").exists():
        others.append(f"--world-expectations={expectations}")
    command = suite.adopting(f"@{tests}", f"--world-results={results}", "-q", *others)
    status = subprocess.run(command, cwd=suite.folder).returncode
    subprocess.run([suite.python, "-m", "shardcheck", "report", results])
    return status


if __name__ == "__main__":
    sys.exit(main())
