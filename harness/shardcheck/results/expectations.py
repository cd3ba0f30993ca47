"""The expectations file: which tests a backend is known to fail, skip or need more room in."""

import json
import re
import reprlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from shardcheck.protocol.capabilities import SHARED
from shardcheck.protocol.wording import count, unknown
from shardcheck.results.causes import by_cause
from shardcheck.results.files import Result, Run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 2
_MOST_BYTES, _MOST = 8 * 2**20, 10**9
_DEEP_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){100}""", re.M
)
_CAUSE = re.compile(r"\w+\.\w+( (is wrong|raises|never returns)( in \w+)?)?")
_KINDS = ("xfail", "skip", "tolerance", "flaky")
_KEYS = ("tests", "reason", "torch", "sizes", "backends")


class ExpectationsError(Exception):
    """The file cannot be used. The message names it, the entry and the fix."""


@dataclass(frozen=True)
class Expectation:
    """One pattern of one entry."""

    origin: str
    """The file and entry, for messages."""
    kind: str
    pattern: str
    reason: str
    torch: SpecifierSet
    sizes: tuple[int, ...]
    backends: tuple[str, ...]
    factor: float
    cause: str = ""
    """An operator, or the start of what triage says of it."""

    def __str__(self) -> str:
        return f"{self.origin} ({self.cause or self.pattern})"

    @property
    def operator(self) -> str:
        return self.cause.partition(" ")[0]

    def allows(self, cause: str, is_flaky: bool) -> bool:
        has_cause = f"{cause.replace('`', '')} ".startswith(f"{self.cause} ")
        return (has_cause or not self.cause) and (is_flaky or self.kind != "flaky")

    def applies(self, backend: str, torch_version: str) -> bool:
        release = Version(torch_version).base_version  # 2.9.0a0+git1234 counts as 2.9.0.
        names = {backend.lower(), backend.lower().removesuffix(f":{SHARED}")}  # It is one library.
        return (not self.backends or bool(names & {*self.backends})) and release in self.torch

    def names(self, test_id: str) -> bool:
        """Whether the pattern names this test.

        Only `*` is special. A folder, file or function stands for every test in it.
        """
        first, *others = self.pattern.rstrip("/").split("*")
        if not test_id.startswith(first):
            return False
        end = len(first)
        for part in others[:-1]:  # The earliest place always serves, so nothing is tried twice.
            if (start := test_id.find(part, end)) < 0:
                return False
            end = start + len(part)
        if others:
            return bool(_ending(others[-1]).search(test_id, end))
        return bool(_ending("").match(test_id, end))


@cache
def _ending(text: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(text)}(\Z|::|/|\[.*\]\Z)", re.DOTALL)


def load(path: Path) -> list[Expectation]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ExpectationsError(f"{path} is over the limit of 8 MB; use `*`, or split it")
        # json's detector is the standard library's way to honour a byte-order mark.
        text = data.decode(json.detect_encoding(data))
        if _DEEP_KEY.search(text):  # The parser's cost grows with the square of its parts.
            raise RecursionError
        document = tomllib.loads(text)
    except OSError as error:
        raise ExpectationsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ExpectationsError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ExpectationsError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise ExpectationsError(
            f"{path} is nested too deeply; no value needs more than a list"
        ) from None
    except ValueError:
        raise ExpectationsError(f"{path} has a number of thousands of digits; remove it") from None
    for key in document.keys() - {"version", *_KINDS}:
        raise ExpectationsError(f"{path}: {unknown('name', key, ['version', *_KINDS])}")
    version = document.pop("version", None)
    if type(version) is int and VERSION < version <= _MOST:
        raise ExpectationsError(
            f"{path} has version {version}, and this shardcheck reads up to {VERSION}. "
            "Upgrade shardcheck."
        )
    if version not in range(1, VERSION + 1) or type(version) is not int:
        raise ExpectationsError(f"{path} must start with the line: version = {VERSION}")
    found = []
    for kind, entries in document.items():
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ExpectationsError(f"{path}: start each entry with [[{kind}]], in double brackets")
        for number, entry in enumerate(entries, 1):
            origin = f"{path}, [[{kind}]] entry {number}"
            try:
                found += _parse(origin, kind, entry)
            except ValueError as error:
                raise ExpectationsError(f"{origin}: {error}") from None
    return found


def _parse(origin: str, kind: str, entry: dict[str, Any]) -> list[Expectation]:
    keys = (*_KEYS, *{"tolerance": ["factor"], "skip": []}.get(kind, ["cause"]))
    for key in entry.keys() - keys:
        raise ValueError(unknown("key", key, keys))
    cause = " ".join(str(entry.get("cause", "")).replace("`", "").replace("::", ".").split())
    if "cause" in entry and not _CAUSE.fullmatch(cause):
        example = '"aten.silu_backward" or "aten.silu_backward is wrong in bfloat16"'
        raise ValueError(f"`cause` must look like {example}, not {_brief(entry['cause'])}")
    patterns = _listed(entry, "tests", str, '"fsdp2/test_init.py::test_meta*"')
    patterns = patterns or (("*",) if cause else ())
    if not patterns:
        raise ValueError("it needs `tests`: a pattern of test ids, or a list of them")
    reason = entry.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError("it needs a `reason`")
    factor = entry.get("factor", 0 if kind == "tolerance" else 1)
    if type(factor) not in (int, float) or not 0 < factor <= _MOST:
        raise ValueError(
            "it needs a positive `factor` of at most 1e9 for the tolerance, as in factor = 4"
        )
    try:
        if re.search(r"\d{10}", releases := entry.get("torch", "")):
            raise InvalidSpecifier
        versions = SpecifierSet(releases)
    except (InvalidSpecifier, TypeError):
        raise ValueError(
            f'`torch` must be a range such as ">=2.9,<2.11", not {_brief(entry["torch"])}'
        ) from None
    sizes = _listed(entry, "sizes", int, "[2, 4]")
    if not all(0 < size <= _MOST for size in sizes):
        raise ValueError("`sizes` are numbers of ranks, from 1 to 1e9, as in [2, 4]")
    backends = tuple(name.strip().lower() for name in _listed(entry, "backends", str, '["cuda"]'))
    return [
        Expectation(
            origin,
            kind,
            _forward_slashes(p),
            reason.strip(),
            versions,
            sizes,
            backends,
            factor,
            cause,
        )
        for p in patterns
    ]


def _brief(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def _forward_slashes(pattern: str) -> str:
    path, separator, name = pattern.strip().partition("::")
    return path.replace("\\", "/") + separator + name


def _listed(entry: dict[str, Any], key: str, kind: type, example: str) -> tuple[Any, ...]:
    value = entry.get(key, [])
    items = value if isinstance(value, list) else [value]
    if not all(type(item) is kind and item for item in items):
        raise ValueError(f"`{key}` must look like {example}, not {_brief(value)}")
    return tuple(items)


def draft(runs: Iterable[Run]) -> str:
    """An expectations file with an entry for each cause of these runs' failures, largest first."""
    import tomli_w  # Pipelines install only pytest and packaging for `shardcheck report`.

    columns: dict[tuple[str, str], list[Result]] = {}
    for run in runs:
        for test in (t for t in run.tests if t.size and not t.reason.startswith("[XPASS")):
            release = ".".join(run.torch_version(test.backend).split(".")[:2])
            columns.setdefault((test.backend, release), []).append(test)
    entries = []
    for (backend, release), tests in sorted(columns.items()):
        where: dict[str, Any] = {"backends": [backend]}
        where |= {"torch": f"=={release}.*"} if re.fullmatch(r"\d+\.\d+", release) else {}
        for kind, is_flaky in (("xfail", False), ("flaky", True)):
            for cause, group in by_cause(t for t in tests if bool(t.flaky) == is_flaky).items():
                reason = {"reason": _printable(cause)}
                entries += [(len(group), kind, which | where | reason) for which in _naming(group)]
    # With no failure it has no key `xfail`, after which an entry could not be added.
    text = (
        f"# Drafted from a run. Confirm each cause, and rewrite its reason.\nversion = {VERSION}\n"
    )
    for number, kind, entry in sorted(entries, key=lambda entry: -entry[0]):
        text += (
            f"\n# This cause failed {count(number, 'test')}.\n[[{kind}]]\n{tomli_w.dumps(entry)}"
        )
    return text


def _naming(group: list[Result]) -> list[dict[str, Any]]:
    """Returns entries that name these tests by their operator.

    If there is none, they go by their ids, in one entry for each set of sizes that failed.
    """
    if _CAUSE.fullmatch(cause := group[0].cause.replace("`", "")):
        return [{"cause": cause}]
    sizes: dict[str, set[int]] = {}
    for test in group:
        sizes.setdefault(_printable(test.id), set()).add(test.size)
    tests: dict[tuple[int, ...], list[str]] = {}
    for test_id, failed in sorted(sizes.items()):
        tests.setdefault(tuple(sorted(failed)), []).append(test_id)
    return [
        {"tests": ids if ids[1:] else ids[0], "sizes": list(failed)}
        for failed, ids in tests.items()
    ]


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
