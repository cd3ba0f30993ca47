"""What shardcheck knows about a collected test, and the names that it goes by."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from shardcheck.plugin import fixtures
from shardcheck.spec import WorldId, WorldSpec

PARAMETER = "_shardcheck_world"
SUITES = "shardcheck_suites"


@dataclass
class Plan:
    """How one distributed test is to run."""

    world: WorldId
    spec: WorldSpec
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


def spec_of(node: pytest.Item) -> WorldSpec:
    markers = list(node.iter_markers("world"))
    for marker in markers:
        if marker.args:
            raise ValueError(
                f"it takes keyword arguments only, as in world(size={marker.args[0]!r})"
            )
    return WorldSpec.parse(marker.kwargs for marker in markers)


def address_of(item: pytest.Item) -> tuple[str, str]:
    """The file and the name in it. Unlike the node id, no plugin rewrites these."""
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]
    return os.path.relpath(item.path, item.config.rootpath), "::".join(names)


def portable_id(item: pytest.Item, world: WorldId) -> str:
    """The same wherever the suites are installed, and for every backend and size."""
    path, name = address_of(item)
    name = name.replace(f"[{world}]", "").replace(f"[{world}-", "[")
    name = name.replace(f"-{world}]", "]").replace(f"-{world}-", "-")
    _, in_suites, relative = item.path.as_posix().rpartition(f"/{SUITES}/")
    return f"{relative if in_suites else path}::{name}"
