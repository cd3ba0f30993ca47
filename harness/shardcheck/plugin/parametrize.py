"""Turns each distributed test into one for each backend and size."""

import os
import re
from collections.abc import Generator
from functools import cache, partial
from pathlib import Path

import pytest

from shardcheck.compat.pytest import marks_of_cases, parametrize_each_case
from shardcheck.plugin import items
from shardcheck.plugin.runtime import Runtime
from shardcheck.protocol.marker import WorldId
from shardcheck.rank.address import address_of
from shardcheck.rank.fixtures import WORLD

_ID = re.compile(r"(?P<path>.*?)::(?P<name>[^\[]+)\[(?P<backend>[\w:.-]+?)-ws(?P<size>\d+)[-\]]")


class Parametrize:
    """Acts on the ranks too, where there is no runtime and only the rank's own world."""

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        yield  # Last, because the project's own hook may give `world` values of its own.
        if items.asks_for_world(metafunc.definition, marks_of_cases(metafunc)):
            worlds = partial(self.worlds, metafunc.definition)
            parametrize_each_case(metafunc, items.PARAMETER, worlds)

    def worlds(self, function: pytest.Item, marks: list[pytest.Mark]) -> list[WorldId]:
        if not items.asks_for_world(function, marks):
            return []
        try:
            spec = items.spec_of(function, marks)
        except ValueError as error:
            message = f"{function.nodeid}: bad @pytest.mark.world: {error}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        if (runtime := self._runtime) is None:
            own = function.config.stash[WORLD]
            return [WorldId(own.backend.name, own.size)]
        requested = [runtime.torchrun.size] if runtime.torchrun else runtime.options.sizes
        sizes = spec.sizes(requested) or spec.sizes([])  # The latter is skipped, with the reason.
        usual = [
            WorldId(runtime.backend_for(name, size), size)
            for name in runtime.default_backends
            for size in sizes
        ]
        named = [world for world in named_worlds(function) if spec.allows(world.size)]
        for world in named:
            runtime.add_backend(world.backend)
        return list(dict.fromkeys([*usual, *named]))


def named_worlds(test: pytest.Item) -> list[WorldId]:
    """Returns the worlds that a test's ids on the command line name.

    They run whatever the options say.
    """
    config, function = test.config, address_of(test).name.partition("[")[0]
    named = _named_on_command_line(tuple(config.args), config.invocation_params.dir)
    return [world for path, world in named.get(function, ()) if path in (test.path, None)]


def named_backends(module: pytest.Module) -> list[str]:
    """The same for all of a file's tests."""
    config = module.config
    named = _named_on_command_line(tuple(config.args), config.invocation_params.dir).values()
    return [world.backend for ids in named for path, world in ids if path in (module.path, None)]


@cache
def _named_on_command_line(
    arguments: tuple[str, ...], folder: Path
) -> dict[str, list[tuple[Path | None, WorldId]]]:
    """Returns the worlds that the command line names, by test function.

    An argument of `--pyargs` has no path.
    """
    named: dict[str, list[tuple[Path | None, WorldId]]] = {}
    for found in filter(None, map(_ID.match, arguments)):
        path = Path(os.path.abspath(folder / found["path"]))
        entry = path if path.exists() else None, WorldId(found["backend"], int(found["size"]))
        if entry not in (entries := named.setdefault(found["name"], [])):
            entries.append(entry)
    return named
