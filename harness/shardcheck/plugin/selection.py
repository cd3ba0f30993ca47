"""Decides which distributed tests can run, and in what order."""

from collections.abc import Generator

import pytest

from shardcheck.plugin import items
from shardcheck.plugin.items import PLAN, Plan, PoolKind
from shardcheck.plugin.options import is_configured
from shardcheck.plugin.parametrize import named_worlds
from shardcheck.plugin.runtime import Collected, Runtime
from shardcheck.protocol.capabilities import why_devices_do_not_fit
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.wording import count
from shardcheck.rank.address import address_of

_CANNOT_RUN = (
    "this kind of test, or one whose marker was added after collection, cannot run on ranks, "
    "because pytest cannot parametrise it by backend and size. Write it as a function or a class, "
    "and ask for `world`."
)


class Selection:
    """Plans each distributed test as it is collected, and hands the selected ones to the ranks."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._distributed: list[pytest.Item] = []

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session) and is_configured(collector.config):
            self._runtime.start_early()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> Generator[None]:
        yield
        if world := items.world_parameter(item):
            names = address_of(item), items.portable_id(item, world)
            item.stash[PLAN] = Plan(world, items.spec_of(item), *names)
        if PLAN in item.stash:
            self._distributed.append(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        runtime = self._runtime
        if "backends" in runtime.options.typed or runtime.options.require:
            _ = (
                runtime.default_backends
            )  # Even with no test for them, so that the run is not green.
        if runtime.collected and not runtime.collected.error:
            runtime.collected.error = self._prepare(runtime.collected)
        if runtime.collected and runtime.collected.error:
            if not hasattr(runtime.config, "workerinput"):
                raise pytest.UsageError(runtime.collected.error)
            items.clear()  # xdist's own process says it, once.
        yield
        self._take_share(items)
        _group_by_pool(items)

    def _prepare(self, collected: Collected) -> str:
        """Mark what cannot run, and hand the rest to the ranks. Returns what stops the run."""
        from shardcheck.launch.limits import why_too_large
        from shardcheck.plugin.runner import run_on_ranks

        runtime = self._runtime
        if runtime.torchrun and hasattr(runtime.config, "workerinput"):
            return "torchrun already runs the tests in parallel; leave out -n"
        if runtime.options.sizes and (problem := why_too_large(max(runtime.options.sizes))):
            return f"--world-sizes: {problem}"
        for item in self._distributed:
            if reason := self._why_skipped(item, collected.found[item.stash[PLAN].world.backend]):
                item.add_marker(pytest.mark.skip(reason=reason))
        in_suites = any(items.SUITES in item.path.parts for item in self._distributed)
        if in_suites or runtime.options.expectations:  # Otherwise, spare the parsers' import.
            from shardcheck.plugin.apply_expectations import apply_expectations
            from shardcheck.results.expectations import ExpectationsError

            try:
                apply_expectations(runtime, collected, self._distributed)
            except ExpectationsError as error:
                return str(error)
        run_on_ranks(runtime, self._distributed)
        return ""

    def _why_skipped(self, item: pytest.Item, info: BackendInfo) -> str:
        plan, torchrun = item.stash[PLAN], self._runtime.torchrun
        size, spec = plan.pool.world.size, plan.spec
        if torchrun and size != torchrun.size:
            return f"needs {spec.demands()}, and torchrun launched {count(torchrun.size, 'rank')}"
        if not (torchrun or spec.sizes(self._runtime.options.sizes) or named_worlds(item)):
            return f"needs {spec.demands()}, which none of the world sizes asked for is"
        for capability in spec.needs:
            if capability in info.lacks:
                return f"needs {capability}: {info.lacks[capability]}"
        wanted = torchrun.local_size if torchrun else size
        return why_devices_do_not_fit(info, wanted)

    def _take_share(self, selected: list[pytest.Item]) -> None:
        """Take every n-th test, in an order that no shuffling plugin changes."""
        job, jobs = self._runtime.options.split
        if jobs > 1:
            ordered = sorted(selected, key=lambda item: (str(_pool_of(item)), item.nodeid))
            ours = set(ordered[job - 1 :: jobs])
            self._runtime.config.hook.pytest_deselected(
                items=[i for i in selected if i not in ours]
            )
            selected[:] = [item for item in selected if item in ours]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._runtime.collected:
            plans = {item.nodeid: item.stash[PLAN] for item in session.items if PLAN in item.stash}
            self._runtime.collected.planned = {
                nodeid: [plan.id, plan.world.backend, plan.world.size]
                for nodeid, plan in plans.items()
            }
            adopted = {plan.address.path for plan in plans.values() if plan.adopted}
            self._runtime.collected.adopted = sorted(adopted)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if PLAN in item.stash or item.get_closest_marker("skip"):
            return
        if items.asks_for_world(item):
            pytest.fail(_CANNOT_RUN, pytrace=False)


def _pool_of(item: pytest.Item) -> PoolKind | None:
    return item.stash[PLAN].pool if PLAN in item.stash else None


def _group_by_pool(selected: list[pytest.Item]) -> None:
    """Bring each pool's tests together. Ordinary tests keep their places."""
    places = [place for place, item in enumerate(selected) if PLAN in item.stash]
    groups: dict[PoolKind | None, list[pytest.Item]] = {}
    for place in places:
        groups.setdefault(_pool_of(selected[place]), []).append(selected[place])
    for place, item in zip(
        places, (item for group in groups.values() for item in group), strict=True
    ):
        selected[place] = item
