"""Turns each distributed test into one per backend and size, and decides which can run."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from shardcheck.backend.registry import BackendInfo
from shardcheck.plugin import items
from shardcheck.plugin.fixtures import WORLD
from shardcheck.plugin.items import PARAMETER, PLAN, Plan
from shardcheck.plugin.runtime import Runtime
from shardcheck.spec import WorldId, WorldSpec
from shardcheck.wording import count

_USES_US = re.compile(rb"mark\.world\b|^(from|import) shardcheck|def test\w*\([^)]*\bworld\b", re.M)
_HAS_ITS_OWN = re.compile(
    rb"""def world\b|import\b.*\bworld\b|import \*|["', ]world["',].*\[|name=.world"""
)


class Parametrize:
    """Acts on the ranks too, where there is no runtime and only the rank's own world."""

    def __init__(self, runtime: Runtime | None) -> None:
        self._runtime = runtime

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if not items.asks_for_world(metafunc.definition):
            return
        try:
            specs = items.specs_of_cases(metafunc.definition)
        except ValueError as error:
            message = f"{metafunc.definition.nodeid}: bad @pytest.mark.world: {error}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        if self._runtime:
            sizes = dict.fromkeys(
                size for spec in specs for size in self._sizes(self._runtime, spec)
            )
            worlds = [
                WorldId(info.name, size) for info in self._runtime.backends() for size in sizes
            ]
        else:
            world = metafunc.config.stash[WORLD]
            worlds = [WorldId(world.backend.name, world.size)]
        metafunc.fixturenames.append(PARAMETER)
        metafunc.parametrize(PARAMETER, worlds, ids=str, indirect=True, scope="function")

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        """Drop the sizes that were made for another `pytest.param` of the same function."""
        made = yield
        if self._runtime is None or not isinstance(made, list):
            return made
        return [
            node
            for node in made
            if not (world := items.world_parameter(node))
            or world.size in self._sizes(self._runtime, items.spec_of(node))
        ]

    @staticmethod
    def _sizes(runtime: Runtime, spec: WorldSpec) -> list[int]:
        requested = [runtime.launch.size] if runtime.launch else runtime.options.sizes
        return spec.sizes(requested) or spec.sizes([])  # The latter is skipped, with the reason.


class Selection:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._collected: list[pytest.Item] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Start the template before the file is imported, so that both import torch at once."""
        if isinstance(collector, pytest.Module) and self._will_need_ranks(collector):
            self._runtime.begin()

    def _will_need_ranks(self, module: pytest.Module) -> bool:
        visible = module.session._fixturemanager.getfixturedefs("world", module) or ()
        if self._runtime.facts or not all(map(items.is_ours, visible)):
            return False
        source = _source(module.path)
        return bool(_USES_US.search(source)) and not _HAS_ITS_OWN.search(source)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> Generator[None]:
        yield
        if world := items.world_parameter(item):
            names = items.address_of(item), items.portable_id(item, world)
            item.stash[PLAN] = Plan(world, items.spec_of(item), *names)
            self._collected.append(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        runtime = self._runtime
        if "backends" in runtime.options.typed or runtime.options.require:
            runtime.backends()  # Even with no test for them, so that the run is not green.
        if runtime.facts and not runtime.facts.error:
            runtime.facts.error = self._prepare()
        if runtime.facts and runtime.facts.error:
            if not hasattr(runtime.config, "workerinput"):
                raise pytest.UsageError(runtime.facts.error)
            items.clear()  # xdist's own process says it, once.
        yield
        self._take_share(items)
        _group_by_world(items)

    def _prepare(self) -> str:
        """Mark what cannot run, and hand the rest to the ranks. Returns what stops the run."""
        from shardcheck.launch.limits import why_too_large
        from shardcheck.plugin.dispatch import Dispatch

        runtime = self._runtime
        if runtime.launch and hasattr(runtime.config, "workerinput"):
            return "torchrun already runs the tests in parallel; leave out -n"
        if runtime.options.sizes and (problem := why_too_large(max(runtime.options.sizes))):
            return f"--world-sizes: {problem}"
        backends = {info.name: info for info in runtime.backends()}
        for item in self._collected:
            plan = item.stash[PLAN]
            if reason := self._why_skipped(plan, backends[plan.world.backend]):
                item.add_marker(pytest.mark.skip(reason=reason))
        in_suites = any(items.SUITES in item.path.parts for item in self._collected)
        if in_suites or runtime.options.expectations:  # Otherwise, spare the parsers' import.
            from shardcheck.plugin.expected import apply_expectations
            from shardcheck.results.expectations import ExpectationsError

            try:
                apply_expectations(runtime, self._collected)
            except ExpectationsError as error:
                return str(error)
        runtime.config.pluginmanager.register(Dispatch(runtime, self._collected))
        return ""

    def _why_skipped(self, plan: Plan, info: BackendInfo) -> str:
        launch, size, spec = self._runtime.launch, plan.world.size, plan.spec
        if launch and size != launch.size:
            return f"needs {spec.demands()}, and torchrun launched {count(launch.size, 'rank')}"
        if not spec.allows(size) or not (launch or spec.sizes(self._runtime.options.sizes)):
            return f"needs {spec.demands()}, which none of the world sizes asked for is"
        for capability in spec.needs:
            if capability in info.lacks:
                return f"needs {capability}: {info.lacks[capability]}"
        wanted = launch.local_size if launch else size
        if info.devices is not None and info.devices < wanted and not info.shares_devices:
            hint = "; with cuda:gloo, ranks share a device" if info.collectives == "nccl" else ""
            return f"needs {wanted} devices, and {info.name} has {info.devices}{hint}"
        return ""

    def _take_share(self, selected: list[pytest.Item]) -> None:
        """Deal the tests out like cards, in an order that no shuffling plugin changes."""
        job, jobs = self._runtime.options.split
        if jobs > 1:
            deck = sorted(selected, key=lambda item: (str(_world_of(item)), item.nodeid))
            ours = set(deck[job - 1 :: jobs])
            self._runtime.config.hook.pytest_deselected(
                items=[i for i in selected if i not in ours]
            )
            selected[:] = [item for item in selected if item in ours]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._runtime.facts:
            plans = [item.stash[PLAN] for item in session.items if PLAN in item.stash]
            self._runtime.facts.planned = [[p.id, p.world.backend, p.world.size] for p in plans]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if PLAN in item.stash or item.get_closest_marker("skip"):
            return
        if items.asks_for_world(item) or items.is_unittest_asking_for_world(item):
            kind = "this kind of test, or one whose marker was added after collection,"
            if getattr(item, "nofuncargs", False):
                kind = "a unittest.TestCase"
            pytest.fail(
                f"{kind} cannot run on ranks, because pytest cannot parametrise it by backend and "
                "size. Write it as a function or a plain class, and ask for `world`.",
                pytrace=False,
            )


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _world_of(item: pytest.Item) -> WorldId | None:
    return item.stash[PLAN].world if PLAN in item.stash else None


def _group_by_world(selected: list[pytest.Item]) -> None:
    """Bring each pool's tests together. Ordinary tests keep their places."""
    places = [place for place, item in enumerate(selected) if PLAN in item.stash]
    groups: dict[WorldId | None, list[pytest.Item]] = {}
    for place in places:
        groups.setdefault(_world_of(selected[place]), []).append(selected[place])
    for place, item in zip(
        places, (item for group in groups.values() for item in group), strict=True
    ):
        selected[place] = item
