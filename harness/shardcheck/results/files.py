"""The results file: versioned JSON that is whole after every test."""

import json
import math
import re
import statistics
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardcheck.results import output
from shardcheck.results.output import ResultsError

FORMAT, VERSION = "shardcheck-results", 6
OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed", "xpassed", "not run")
ON_HOST = "passed on the host"
"""How reports show a pass that never touched its backend's device."""
FLAKY = "flaky"
"""And one that came only when the test ran again."""
TIMINGS = "shardcheck timings"
"""The property under which a test records them."""
BAD = ("failed", "error")
_MARK, _CLOSING = f'"format": "{FORMAT}"', b"\n]}\n"
_OPENING, _FIRST_BYTES, _MOST_BYTES = re.compile(r'\s*\{\s*"'), 2**16, 2**29
_ADDED: dict[int, dict[str, dict[str, Any]]] = {
    2: {"run": {"adopted": []}, "tests": {"touched_device": None}},
    3: {"run": {"errors": []}},
    4: {"run": {"timings": []}, "tests": {"cause": "", "flaky": None}},
    5: {"run": {"memory": []}},
    6: {"memory": {"moment": ""}},
}
"""The fields that came with each version, and their values in an earlier file."""


@dataclass(slots=True)
class Result:
    """How one test went on one backend and world size."""

    id: str
    """Relative to the suites, and without the backend and size."""
    backend: str
    size: int
    outcome: str = "not run"
    reason: str = ""
    seconds: float = 0.0
    worst_error: float | None = None
    """The largest difference from the reference, over the reference's largest element."""
    detail: str = ""
    touched_device: bool | None = None
    """Known only of an adopted test on an accelerator."""
    cause: str = ""
    """The operator that triage found wrong, and how."""
    flaky: list[int] | None = None
    """The test's numbers of failures and of runs, if it both failed and passed."""

    @property
    def passed_on_host(self) -> bool:
        return self.outcome in ("passed", "xpassed") and self.touched_device is False

    @property
    def shown(self) -> str:
        if self.flaky and self.outcome == "passed":
            return FLAKY
        return ON_HOST if self.passed_on_host else self.outcome

    @property
    def executed(self) -> bool:
        return self.outcome in ("passed", "failed", "xfailed", "xpassed")


@dataclass
class Errors:
    """What `shardcheck compare` measured, for the result with this id, backend and size."""

    id: str
    backend: str
    size: int
    tensors: list[list[Any]]
    """A row for each tensor: the step, kind, name, error (None if not finite) and tolerance."""
    not_compared: list[str]


@dataclass
class Timing:
    """What `shardcheck bench` measured of one collective, at one number of bytes."""

    backend: str
    size: int
    collective: str
    dtype: str
    bytes: int
    bus_bytes: float
    """What each link must carry, by nccl-tests' formulas."""
    seconds: list[float]
    """For one call, in each round."""

    @property
    def latency(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class MemoryUse:
    """What `shardcheck dry-run` found on one rank, through the step with its peak."""

    id: str
    size: int
    rank: int
    capacity: int | None
    kinds: list[str]
    points: list[list[int]]
    """Each has the bytes of every kind."""
    moment: str = ""
    """The moment of the peak, as in `in the evaluation after step 200, at train.py:9`."""


@dataclass
class Run:
    """The content of one results file."""

    started: str = ""
    complete: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)
    backends: list[dict[str, Any]] = field(default_factory=list)
    planned: list[list[Any]] = field(default_factory=list)
    """The id, backend and size of every selected test, so that a killed run shows its gaps."""
    adopted: list[str] = field(default_factory=list)
    """The files that hold adopted tests."""
    errors: list[Errors] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    memory: list[MemoryUse] = field(default_factory=list)
    tests: list[Result] = field(default_factory=list)

    def torch_version(self, backend: str) -> str:
        versions = [info["versions"] for info in self.backends if info["name"] == backend]
        return str(versions[0].get("torch", "unknown")) if versions else "unknown"

    def results(self) -> list[Result]:
        """One for each planned or reported test."""
        reported = {(test.id, test.backend, test.size) for test in self.tests}
        return self.tests + [Result(*plan) for plan in self.planned if tuple(plan) not in reported]


class Writer:
    """Keeps a results file up to date while its run goes on."""

    def __init__(self, path: Path) -> None:
        output.require_ours(path, _MARK)
        self._path, self._is_stream = path, output.is_stream(path)
        self._as_left: tuple[int, int] | None = None
        """The file's inode and size, while it holds all results so far."""

    def write(self, run: Run, is_final: bool = True) -> None:
        """A pipe or a device gets only the final results."""
        if self._is_stream and not is_final:
            return
        self._as_left = None
        head = {"format": FORMAT, "version": VERSION, **vars(run)}
        del head["tests"]
        head |= {name: list(map(vars, head[name])) for name in ("errors", "timings", "memory")}
        tests = ",\n".join(json.dumps(asdict(test)) for test in run.tests)
        content = f'{json.dumps(head)[:-1]}, "tests": [\n{tests}'.encode() + _CLOSING
        output.require_ours(self._path, _MARK)
        output.write(self._path, content)
        self._as_left = self._state()

    def has_lost_its_file(self) -> bool:
        return self._as_left is not None and self._as_left != self._state()

    def append(self, run: Run) -> None:
        """Add its last test. After a failure, nothing is added until the next `write`."""
        if self.has_lost_its_file():
            return self.write(run, is_final=False)
        if not self._as_left:
            return
        entry = ((",\n" if run.tests[1:] else "") + json.dumps(asdict(run.tests[-1]))).encode()
        end, self._as_left = self._as_left[1], None
        try:
            with self._path.open("ab") as file:  # On a full disk, only these spaces are cut short.
                file.write(b" " * len(entry))
            with self._path.open("r+b") as file:  # One write, so that a kill leaves it whole.
                file.seek(end - len(_CLOSING))
                file.write(entry + _CLOSING)
        except OSError as error:
            raise output.cannot_write(self._path, error) from None
        self._as_left = self._state()

    def _state(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size
        return None


def _content_of(path: Path) -> bytes:
    """An input that is endless, or plainly something else, is not read to its end."""
    with path.open("rb") as file:
        start = file.read(_FIRST_BYTES)
        text = start.decode(json.detect_encoding(start), "ignore")
        if len(start) < _FIRST_BYTES or not _OPENING.match(text):
            return start
        if path.is_file():
            return start + file.read()
        if len(content := start + file.read(_MOST_BYTES)) <= _MOST_BYTES:
            return content
    raise ResultsError(f"{path} is over the limit of 512 MiB for a pipe; save it as a file")


def read(path: Path) -> Run:
    try:
        data = json.loads(_content_of(path))
    except OSError as error:
        raise ResultsError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ResultsError(
            f"{path} is damaged or is not JSON ({error}). Results are written by --world-results."
        ) from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ResultsError(f"{path} is not a shardcheck results file, as --world-results writes")
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise ResultsError(
            f"{path} has format version {version}, and this shardcheck reads up to {VERSION}. "
            "Upgrade shardcheck."
        )
    try:
        _require(type(version) is int and version >= 1, f"its version is {version!r}")
        _require(isinstance(data["tests"], list), "tests is not a list")
        for added in (added for since, added in _ADDED.items() if data["version"] < since):
            for part, fields in added.items():
                for entry in [data] if part == "run" else data[part]:
                    entry.update(fields)
        return _parse(data)
    except KeyError as error:
        raise ResultsError(f"{path} is damaged: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ResultsError(f"{path} is damaged: {error}") from None


def _parse(data: dict[str, Any]) -> Run:
    run = Run(**{name: data[name] for name in vars(Run())})
    run.tests = [Result(*map(test.__getitem__, Result.__slots__)) for test in data["tests"]]
    run.errors = [Errors(**errors) for errors in data["errors"]]
    run.timings = [Timing(**timing) for timing in data["timings"]]
    run.memory = [MemoryUse(**use) for use in data["memory"]]
    for validate in (_validate_tests, _validate_measurements, _validate_machine):
        validate(run)
    return run


def _validate_tests(run: Run) -> None:
    for test in run.tests:
        texts = type(test.id) is type(test.backend) is type(test.reason) is type(test.detail) is str
        numbers = type(test.size) is int and _is_number(test.seconds)
        error = test.worst_error is None or _is_number(test.worst_error)
        touched = test.touched_device is None or type(test.touched_device) is bool
        is_pair = test.flaky is None or [*map(type, test.flaky)] == [int, int]
        texts &= type(test.cause) is str
        if not (texts and numbers and error and touched and is_pair and test.outcome in OUTCOMES):
            raise ValueError(f"the entry for {test.id!r} is not valid")
    for test_id, backend, size in run.planned:
        _require(
            type(test_id) is type(backend) is str and type(size) is int, "planned is not valid"
        )
    _require(
        isinstance(run.adopted, list) and {*map(type, run.adopted)} <= {str}, "adopted is not valid"
    )


def _validate_measurements(run: Run) -> None:
    for errors in run.errors:
        texts = {*map(type, (errors.id, errors.backend, *errors.not_compared))} == {str}
        _require(texts and type(errors.size) is int, "errors is not valid")
        for step, kind, name, error, allowed in errors.tensors:
            numbers = type(step) is int and _is_number(error or 0) and _is_number(allowed)
            _require(numbers and type(kind) is type(name) is str, "errors is not valid")
    for each in run.timings:
        texts = {*map(type, (each.backend, each.collective, each.dtype))} == {str}
        amounts = [each.size, each.bytes, *each.seconds]
        numbers = all(_is_number(n) and 0 < n < math.inf for n in amounts) and len(amounts) > 2
        _require(texts and numbers and _is_number(each.bus_bytes), "timings is not valid")
    for use in run.memory:
        counts = [
            use.size,
            use.rank,
            use.capacity or 0,
            *(n for point in use.points for n in point),
        ]
        texts = {*map(type, (use.id, use.moment, *use.kinds))} == {str}
        is_table = all(len(point) == len(use.kinds) for point in use.points)
        _require(texts and is_table and all(map(_is_number, counts)), "memory is not valid")


def _validate_machine(run: Run) -> None:
    for info in run.backends:
        _require(
            isinstance(info["name"], str) and isinstance(info["versions"], dict), "bad backend"
        )
    _require(isinstance(run.machine, dict) and isinstance(run.versions, dict), "bad machine")


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
