"""The `project` fixture: a folder in which a test runs real pytest or `shardcheck`."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

ADOPTED = Path(__file__).parent / "adopted"
STANDINS = Path(__file__).parent / "standins"
# Importing torch in pytest's own process too would make each launch half as long again.
PRELUDE = """\
import os, sys, time, signal, pytest, shardcheck
if shardcheck.on_rank(): import torch, torch.distributed as dist
"""


@dataclass
class Case:
    outcome: str
    message: str
    text: str
    seconds: float


@dataclass
class Run:
    status: int
    output: str
    cases: dict[str, Case]

    def __getitem__(self, name):
        found = [case for key, case in self.cases.items() if name in (key, key.partition("[")[0])]
        assert len(found) == 1, f"{name} among {list(self.cases)}\n{self.output}"
        return found[0]

    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}

    def assert_says(self, status, *patterns):
        assert self.status == status, self.output
        assert [p for p in patterns if not re.search(p, self.output)] == [], self.output

    def assert_all_passed(self, number):
        assert (self.status, [*self.outcomes().values()]) == (0, ["passed"] * number), self.output


class Project:
    def __init__(self, folder):
        self.folder, self.scratch = folder / "project", folder / "scratch"
        self.folder.mkdir()
        self.scratch.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "COV_"))}
        self.mark = uuid.uuid4().hex
        self.environment = inherited | {
            "TMPDIR": str(self.scratch),
            "MARK": self.mark,
            "COLUMNS": "200",
        }

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def tests(self, source, name="test_it.py"):
        return self.write(name, PRELUDE + textwrap.dedent(source))

    def adopt(self, *names):
        """Copy these suites from `adopted/`, with the modules that they import."""
        for name in ("bases", "pooled", *names):
            source = (ADOPTED / f"{name}.py").read_text()
            self.write(f"test_{name}.py" if name in names else f"{name}.py", source)
        self.write("conftest.py", "pytest_plugins = ['pooled']" if "on_pools" in names else "")

    def line(self, text, name="test_it.py"):
        """`test_it.py:12`, for the one line that holds `text`."""
        lines = (self.folder / name).read_text().splitlines()
        [number] = [number for number, line in enumerate(lines, 1) if text in line]
        return f"{name}:{number}"

    def install(self, name, entry_points="", version="1.0"):
        """Make a distribution's metadata visible, as pip would."""
        self.write(
            f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n"
        )
        self.write(f"site/{name}-{version}.dist-info/entry_points.txt", entry_points)
        paths = [str(self.folder / "site"), self.environment.get("PYTHONPATH")]
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def start(self, *command, python=(), **variables):
        return subprocess.Popen(
            [sys.executable, *python, "-m", *map(str, command)] if command[0] != "ip" else command,
            cwd=self.folder,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=_reset_signals,
        )

    def finish(self, process):
        try:
            output = process.communicate(timeout=400)[0]
        finally:
            process.kill()
        report = self.folder / "junit.xml"
        cases = (
            dict(map(_case, ElementTree.parse(report).iter("testcase"))) if report.exists() else {}
        )
        report.unlink(missing_ok=True)
        return Run(process.returncode, output, cases)

    def command(self, *arguments, **variables):
        return self.finish(self.start("shardcheck", *arguments, **variables))

    def pytest(self, *arguments, shuffles=False, **variables):
        """Runs on `cpu` unless told otherwise, so that a GPU in this machine changes nothing."""
        options = [] if shuffles else ["-p", "no:randomly"]
        options += ["-o", "world_backends=cpu", "--junitxml=junit.xml", "--basetemp=base"]
        return self.finish(self.start("pytest", *options, *arguments, **variables))

    def dry_pytest(self, *arguments):
        """For what is decided before a rank starts. Backends are made up, and torch is not loaded."""
        paths = filter(None, [str(STANDINS), self.environment.get("PYTHONPATH")])
        return self.pytest("-p", "no_probes", *arguments, PYTHONPATH=os.pathsep.join(paths))

    def processes(self):
        """Every live process that descends from a command of this project."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"MARK={self.mark}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
            except OSError:
                continue
        return found

    def assert_nothing_is_left(self, but=()):
        def leftovers():
            # Importing an older torch makes such a folder, which a terminated rank leaves.
            torchs = {path.parent for path in self.scratch.glob("tmp*/_remote_module_*.py")}
            files = [path.name for path in {*self.scratch.iterdir()} - torchs]
            return self.processes(), [
                name
                for name in files
                if not name.startswith(("torchinductor", "torchelastic", "pytest-of", *but))
            ]

        wait_until(lambda: leftovers() == ([], []), lambda: f"left behind: {leftovers()}", 10)


def _reset_signals():
    """A job in the background, or under nohup, inherits these as ignored."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def wait_until(condition, complaint=lambda: "it never happened", seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, complaint()
        time.sleep(0.05)


def _case(element):
    tags = {"failure": "failed", "error": "error", "skipped": "skipped"}
    verdicts = [child for child in element if child.tag in tags]
    verdict = min(verdicts, key=lambda child: child.tag == "skipped", default=None)
    name, seconds = element.get("name"), float(element.get("time"))
    if verdict is None:
        return name, Case("passed", "", "", seconds)
    outcome = "xfailed" if verdict.get("type") == "pytest.xfail" else tags[verdict.tag]
    message = re.sub(r'^failed on \w+ with "', "", verdict.get("message"))
    return name, Case(outcome, message, verdict.text or "", seconds)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For a module whose tests all read one run."""
    return Project(tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """For a module with several such runs."""
    return lambda: Project(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def wait():
    return wait_until
