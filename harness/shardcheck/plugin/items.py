"""Which tests are distributed, what is planned for each, and the names that it goes by."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import pytest

from shardcheck.compat.pytest import fixture_definitions
from shardcheck.plugin.options import is_configured
from shardcheck.protocol.marker import WorldId, WorldSpec
from shardcheck.protocol.messages import Address, Adopts, ListedTest
from shardcheck.rank.address import address_of
from shardcheck.rank.fixtures import USES_WORLD, is_ours

if TYPE_CHECKING:
    from shardcheck.results.expectations import Expectation

_ARGUMENTS = [argument.name for argument in fields(WorldSpec)]
MARKER = f"world({', '.join(_ARGUMENTS)}): run the test on several ranks"
PARAMETER = "_shardcheck_world"
SUITES = "shardcheck_suites"


class PoolKind(NamedTuple):
    """Tests of one kind can follow each other on the same ranks."""

    world: WorldId
    adopts: Adopts | None


@dataclass
class Plan:
    """How one distributed test is to run."""

    world: WorldId
    spec: WorldSpec
    address: Address
    id: str
    """The portable one."""
    adopted: ListedTest | None = None
    tolerance: float = 1.0
    expectations: dict[str, str] = field(default_factory=dict)
    """The kind of each entry that applies."""
    allowances: list["Expectation"] = field(default_factory=list)
    """The expectations that allow a failure only once its cause is known."""

    @property
    def pool(self) -> PoolKind:
        size = self.adopted.processes if self.adopted else self.world.size
        return PoolKind(
            WorldId(self.world.backend, size), self.adopted.kind if self.adopted else None
        )


@dataclass
class Diagnosis:
    """What running a failed test again has shown."""

    test: str
    cause: str = ""
    flaky: tuple[int, int] | None = None
    """The test's numbers of failures and of runs, if one of those passed."""
    lines: list[str] = field(default_factory=list)
    allowed_by: str = ""
    """The entry that expects it."""
    reproduction: str = ""
    """The line that says where its reproduction is."""


PLAN, DIAGNOSIS = pytest.StashKey[Plan](), pytest.StashKey[Diagnosis]()


class Notes(TypedDict, total=False):
    """What `report.world` holds, on each report of a distributed test."""

    test: tuple[str, str, int]
    """The test's portable id, backend and size."""
    reason: str
    diagnosis: dict[str, Any]
    raising_rank: int | None
    expectations: dict[str, str]
    leaks: list[str]
    snapshots: list[tuple[str, int, str, str]]
    worst_error: float
    remarks: list[str]
    tolerance_used: float
    touched_device: bool


def notes_of(report: pytest.TestReport) -> Notes | None:
    """Another plugin may have an attribute of that name."""
    notes = getattr(report, "world", None)
    return notes if isinstance(notes, dict) and "expectations" in notes else None  # type: ignore[return-value]


def asks_for_world(node: pytest.Item, nearer: Iterable[pytest.Mark] = ()) -> bool:
    """Whether it reaches our fixture or has our marker, rather than a project's own."""
    definitions = fixture_definitions(node, "world")
    for definition in reversed(definitions):
        if is_ours(definition):
            return True
        if "world" not in definition.argnames:
            break
    return any(_is_our_marker(m, node.config, bool(definitions)) for m in _markers(node, nearer))


def _is_our_marker(marker: pytest.Mark, config: pytest.Config, has_own_fixture: bool) -> bool:
    """One sign of a project's own `world` may be a mistake of a user of ours. Two are not."""
    names = (line.partition(":")[0].partition("(")[0].strip() for line in config.getini("markers"))
    is_declared_twice = [*names].count("world") > 1
    has_our_arguments = marker.kwargs and not marker.args and marker.kwargs.keys() <= {*_ARGUMENTS}
    signs = has_own_fixture + is_declared_twice + (not has_our_arguments)
    return signs < 2 or is_configured(config)


def _markers(node: pytest.Item, nearer: Iterable[pytest.Mark]) -> list[pytest.Mark]:
    # pytest lists a parameter's marks after the function's.
    callspec = getattr(node, "callspec", None)
    marks = (*nearer, *(callspec.marks if callspec else ()), *node.iter_markers("world"))
    return [mark for mark in marks if mark.name == "world"]


def spec_of(node: pytest.Item, nearer: Iterable[pytest.Mark] = ()) -> WorldSpec:
    markers = _markers(node, nearer)
    for marker in markers:
        if marker.args:
            raise ValueError(
                f"it takes keyword arguments only, as in world(size={marker.args[0]!r})"
            )
    return WorldSpec.parse(marker.kwargs for marker in markers)


def world_parameter(item: pytest.Item) -> WorldId | None:
    callspec = getattr(item, "callspec", None)
    world = callspec.params.get(PARAMETER) if callspec else None
    return world if isinstance(world, WorldId) else None


def portable_id(item: pytest.Item, world: WorldId) -> str:
    """The same wherever the suites are installed, and for every backend and size."""
    address = address_of(item)
    name = address.name.replace(f"[{world}]", "").replace(f"[{world}-", "[")
    _, in_suites, relative = item.path.as_posix().rpartition(f"/{SUITES}/")
    return f"{relative if in_suites else address.path}::{name}"


class OwnTests:
    """Marks the tests that use `world`, on a rank that runs adopted tests."""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.stash[USES_WORLD] = asks_for_world(item)
