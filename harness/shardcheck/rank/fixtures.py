"""The fixtures. They have a value on the ranks only."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from shardcheck.world import World

WORLD = pytest.StashKey["World"]()
USES_WORLD = pytest.StashKey[bool]()
"""Marks a test that uses `world`, on a rank that runs adopted tests."""
SHARED_FOLDER = pytest.StashKey[Path]()


@pytest.fixture(scope="session")
def world(request: pytest.FixtureRequest) -> "World":
    """This rank's place among the ranks that run the test, with its device and process group."""
    if WORLD not in request.config.stash:
        pytest.fail(
            "`world` was asked for too late, as by request.getfixturevalue(): this test is already "
            "running in pytest's own process. Name `world` as an argument of the test or of one "
            "of its fixtures, or mark the test @pytest.mark.world.",
            pytrace=False,
        )
    return request.config.stash[WORLD]


@pytest.fixture
def world_tmp_path(world: "World", request: pytest.FixtureRequest) -> Path:
    """An empty folder that all ranks of this test share. `tmp_path` is each rank's own."""
    folder = request.config.stash[SHARED_FOLDER]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_ours(definition: pytest.FixtureDef[Any]) -> bool:
    return definition.func.__module__ == __name__
