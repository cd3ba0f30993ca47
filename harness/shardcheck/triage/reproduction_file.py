"""Saves a reproduction, and runs it, so that the report can say whether it fails by itself."""

import re
import subprocess
import sys
from pathlib import Path

from shardcheck.protocol.triage import Finding
from shardcheck.protocol.wording import first_line
from shardcheck.results import output
from shardcheck.triage.report import MARK

_SECONDS = 120


def save_and_try(finding: Finding, backend: str, folder: Path) -> list[str]:
    """Returns the lines for the report."""
    if not finding.reproduction:
        return []
    name = re.sub(r"[^\w-]+", "_", f"{backend}-{finding.operator}-{finding.dtype}")
    try:
        output.require_ours(path := folder / f"{name}.py", MARK)
        output.write(path, finding.reproduction.encode())
    except (OSError, output.ResultsError) as error:
        return [f"  its reproduction could not be saved: {error}"]
    return [f"  reproduction: {path}", f"  by itself, {_outcome(path)}"]


def _outcome(path: Path) -> str:
    command = [sys.executable, str(path)]
    try:
        run = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not end in {_SECONDS} s"
    if not run.returncode:
        return "it passes: the fault needs something that the test or its project sets up"
    errors = re.findall(r"^[\w.]+Error: .*", run.stderr, re.M) or [f"exit code {run.returncode}"]
    return f"it fails with {first_line(errors[-1])}"
