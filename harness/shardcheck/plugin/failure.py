"""A verdict in the shape that pytest's reporters expect, ending with the command that reruns it."""

import os
import shlex
from dataclasses import dataclass
from typing import Any

import pytest

from shardcheck.compat.pytest import ungrouped_options
from shardcheck.plugin.items import PLAN
from shardcheck.plugin.options import Options
from shardcheck.verdict.judge import Verdict

COMMAND = "SHARDCHECK_COMMAND"
"""Set by `shardcheck run`, whose test ids are relative to the suites."""


@dataclass
class Crash:
    """The one line that short summaries and JUnit show."""

    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.lineno}: {self.message}"


class Failure:
    """The `longrepr` of a distributed test that failed."""

    def __init__(self, item: pytest.Item, verdict: Verdict, options: Options) -> None:
        path, _, line = verdict.where.rpartition(":")
        self.reprcrash = Crash(path or str(item.path), int(line or 0), verdict.message)
        self._text = f"{verdict.text}\nrerun: {rerun_command(item, options)}"

    def __str__(self) -> str:
        return self._text

    def toterminal(self, writer: Any) -> None:
        for number, line in enumerate(self._text.split("\n")):
            is_error = line.startswith("E ")
            writer.line(line, red=is_error, bold=is_error or number == 0)


def rerun_command(item: pytest.Item, options: Options) -> str:
    config, plan = item.config, item.stash[PLAN]
    if COMMAND in os.environ:
        words = [*os.environ[COMMAND].split(), item.nodeid]
    else:
        path = os.path.relpath(item.path, config.invocation_params.dir)
        words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    if options.backends != ["auto"]:
        words += ["--world-backends", plan.world.backend]
    words += [f"--world-{n}" for n in ("adopt", "triage") if config.getoption(f"shardcheck_{n}")]
    if plan.adopted:
        words += ["--world-sizes", options.typed["sizes"]] if "sizes" in options.typed else []
    elif plan.world.size not in plan.spec.sizes([]) or (options.sizes and not plan.spec.size):
        words += ["--world-sizes", str(plan.world.size)]
    for name in ("timeout", "timeout_scale", "expectations", "card"):
        if name in options.typed:
            words += [f"--world-{name.replace('_', '-')}", options.typed[name]]
    for warning in config.getoption("pythonwarnings", None) or ():
        words += ["-W", warning]
    return shlex.join(words + _project_options(config))


def _project_options(config: pytest.Config) -> list[str]:
    """What was given to the options that the project's conftest files define."""
    words = []
    for flag, destination in ungrouped_options(config).items():
        value = getattr(config.option, destination, None)
        if flag not in {argument.partition("=")[0] for argument in config.invocation_params.args}:
            continue
        values = value if isinstance(value, list) else [value]
        words += [flag] if isinstance(value, bool) else [f"{flag}={each}" for each in values]
    return words
