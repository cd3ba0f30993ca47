"""The command-line options. Each has an ini key of the same name."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from shardcheck.protocol import cards
from shardcheck.protocol.role import in_child
from shardcheck.results import gate


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _backends(text: str) -> list[str]:
    if not _words(text):
        raise ValueError("it is empty; name a backend, or auto")
    return _words(text)


def _sizes(text: str) -> list[int]:
    if not all(word.isdecimal() and int(word) > 0 for word in _words(text)):
        raise ValueError(f"expected whole numbers of 1 or more, as in 2,4, not {text!r}")
    return sorted({int(word) for word in _words(text)})


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise ValueError(f"expected a positive number, not {text!r}")
    return number


def _share(text: str) -> tuple[int, int]:
    job, _, jobs = text.partition("/")
    if not (job.isdecimal() and jobs.isdecimal() and 1 <= int(job) <= int(jobs)):
        raise ValueError(f"expected JOB/JOBS with JOB from 1 to JOBS, as in 2/4, not {text!r}")
    return int(job), int(jobs)


def _path(text: str) -> list[Path]:
    return [Path(text).expanduser()] if text else []


def _paths(text: str, folder: Path = Path()) -> list[Path]:
    """Commas and lines separate them, unless a file's own path holds the comma."""
    paths = []
    for parts in (line.split(",") for line in text.splitlines()):
        while parts:
            for length in range(len(parts), 0, -1):
                named = _path(",".join(parts[:length]).strip())
                if named and os.path.isfile(folder / named[0]):
                    break
            paths += named
            del parts[:length]
    return paths


OPTIONS: dict[str, tuple[str, str, Callable[[str], Any], str]] = {
    "backends": (
        "NAMES",
        "auto",
        _backends,
        "as in cpu,cuda or cuda:gloo; auto is every real one, and auto,sim adds the simulated one",
    ),
    "sizes": ("SIZES", "", _sizes, "world sizes for tests that do not pin theirs, as in 2,4"),
    "timeout": ("SECONDS", "120", _positive, "time-out of a test whose marker gives none"),
    "timeout_scale": ("FACTOR", "1", _positive, "multiplies every time-out, for slow hardware"),
    "results": ("FILE.json", "", _path, "write the results, for `shardcheck report`"),
    "logs": ("FOLDER", "", _path, "keep what each rank printed, a file for each rank"),
    "expectations": ("FILES", "", _paths, "TOML files of expected failures, skips and tolerances"),
    "require": ("BACKEND=COUNT", "", gate.parse, "fail if a backend executes fewer tests"),
    "preload": ("MODULES", "", _words, "import these once, before the ranks are forked"),
    "card": ("NAME", "H100", cards.parse, "the CUDA card that adopted tests are told they have"),
    "split": ("JOB/JOBS", "1/1", _share, "run one even share of the tests, as in 2/4"),
}
SWITCHES = {
    "fresh": "give every test new ranks",
    "triage": "run a failed test again, to name the first wrong operator and to see if it is flaky",
    "adopt": "run tests that were written for CUDA, with any harness or none, on each backend",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck", "distributed tests (shardcheck)")
    for name, (metavar, default, _, about) in OPTIONS.items():
        about += f" (default: {default})" if default else ""
        group.addoption(flag(name), dest=f"shardcheck_{name}", metavar=metavar, help=about)
        parser.addini(f"world_{name}", about, default="")
    for name, about in SWITCHES.items():
        group.addoption(flag(name), dest=f"shardcheck_{name}", action="store_true", help=about)
        parser.addini(f"world_{name}", about, type="bool", default=False)


def flag(name: str) -> str:
    return f"--world-{name.replace('_', '-')}"


@dataclass
class Options:
    """The value of each, from the command line or else the ini file."""

    backends: list[str]
    sizes: list[int]
    timeout: float
    timeout_scale: float
    results: list[Path]
    logs: list[Path]
    expectations: list[Path]
    require: dict[str, int]
    preload: list[str]
    split: tuple[int, int]
    card: str
    fresh: bool
    adopt: bool
    triage: bool
    typed: dict[str, str]
    """What was given on the command line."""

    @classmethod
    def read(cls, config: pytest.Config) -> "Options":
        values: dict[str, Any] = {}
        typed = {}
        for name, (_, default, parse, _) in OPTIONS.items():
            text, source = config.getoption(f"shardcheck_{name}"), flag(name)
            folder = config.invocation_params.dir
            if text is None:
                source, folder = f"world_{name}", config.rootpath
                text = _ini(config, source) or default
            else:
                typed[name] = text
            try:
                values[name] = _paths(text, folder) if parse is _paths else parse(text)
            except ValueError as error:
                raise pytest.UsageError(f"{source}: {error}") from None
            if parse in (_path, _paths):
                values[name] = [folder / path for path in values[name]]
        values |= {name: is_set(config, name) for name in SWITCHES}
        values["adopt"] &= not in_child()
        return cls(**values, typed=typed)


def is_configured(config: pytest.Config) -> bool:
    """Whether any option or ini key of ours is set, which shows that the project uses us."""
    return any(is_set(config, name) for name in (*OPTIONS, *SWITCHES))


def is_set(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(f"shardcheck_{name}")) or is_set_in_ini(config, name)


def is_set_in_ini(config: pytest.Config, name: str) -> bool:
    try:
        return bool(config.getini(f"world_{name}"))
    except ValueError as error:
        raise pytest.UsageError(f"world_{name}: {error}; write true or false") from None


def _ini(config: pytest.Config, key: str) -> str:
    try:
        value = config.getini(key)
    except TypeError:
        raise pytest.UsageError(f'{key}: write it as text, as in {key} = "2,4"') from None
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
