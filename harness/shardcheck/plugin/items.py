"""What shardcheck knows about a collected test, and the names that it goes by."""

import inspect
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pytest

from shardcheck.plugin import fixtures
from shardcheck.spec import WorldId, WorldSpec

PARAMETER = "_shardcheck_world"
_PARAMETER_SET = type(pytest.param())
SUITES = "shardcheck_suites"
_relative = cache(os.path.relpath)


@dataclass
class Plan:
    """How one distributed test is to run."""

    world: WorldId
    spec: WorldSpec
    address: tuple[str, str]
    id: str
    """The portable one."""
    tolerance: float = 1.0
    expectations: dict[str, str] = field(default_factory=dict)
    """The kind of each entry that applies."""


PLAN = pytest.StashKey[Plan]()


def is_ours(definition: pytest.FixtureDef[Any]) -> bool:
    return definition.func.__module__ == fixtures.__name__


def asks_for_world(node: pytest.Item) -> bool:
    """Whether it has the marker or reaches our `world`, rather than a project's own."""
    if node.get_closest_marker("world"):
        return True
    info = getattr(node, "_fixtureinfo", None)
    definitions: Sequence[pytest.FixtureDef[Any]] = (
        info.name2fixturedefs.get("world", ()) if info else ()
    )
    for definition in reversed(definitions):
        if is_ours(definition) or "world" not in definition.argnames:
            return is_ours(definition)
    return False


def is_unittest_asking_for_world(item: pytest.Item) -> bool:
    """pytest gives such a method no arguments, so its fixtures do not show the request."""
    if not getattr(item, "nofuncargs", False):
        return False
    parameter = inspect.signature(item.function).parameters.get("world")  # type: ignore[attr-defined]
    patched = hasattr(item.function, "__wrapped__")  # type: ignore[attr-defined]
    return parameter is not None and parameter.default is parameter.empty and not patched


def world_parameter(node: object) -> WorldId | None:
    callspec = getattr(node, "callspec", None)
    world = callspec.params.get(PARAMETER) if callspec else None
    return world if isinstance(world, WorldId) else None


def specs_of_cases(definition: pytest.Function) -> list[WorldSpec]:
    """The function's own, and that of each `pytest.param` with a marker of its own."""
    sources = [
        m.args[1] if len(m.args) > 1 else m.kwargs.get("argvalues")
        for m in definition.iter_markers("parametrize")
    ]
    sources += [
        d.params for each in definition._fixtureinfo.name2fixturedefs.values() for d in each
    ]
    cases = [case for source in sources if isinstance(source, list | tuple) for case in source]
    marks = [case.marks for case in cases if isinstance(case, _PARAMETER_SET)]
    return [spec_of(definition), *(spec_of(definition, own) for own in marks if own)]


def spec_of(node: pytest.Item, nearer: Iterable[Any] = ()) -> WorldSpec:
    # pytest lists a parameter's marks after the function's.
    callspec = getattr(node, "callspec", None)
    markers = [
        m
        for m in (*nearer, *(callspec.marks if callspec else ()), *node.iter_markers())
        if m.name == "world"
    ]
    for marker in markers:
        if marker.args:
            raise ValueError(
                f"it takes keyword arguments only, as in world(size={marker.args[0]!r})"
            )
    return WorldSpec.parse(marker.kwargs for marker in markers)


def address_of(item: pytest.Item) -> tuple[str, str]:
    """The file and the name in it. Ranks, too, read these before plugins modify the items."""
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]
    return _relative(item.path, item.config.rootpath), "::".join(names)


def portable_id(item: pytest.Item, world: WorldId) -> str:
    """The same wherever the suites are installed, and for every backend and size."""
    path, name = address_of(item)
    name = name.replace(f"[{world}]", "").replace(f"[{world}-", "[")
    name = name.replace(f"-{world}]", "]").replace(f"-{world}-", "-")
    _, in_suites, relative = item.path.as_posix().rpartition(f"/{SUITES}/")
    return f"{relative if in_suites else path}::{name}"
