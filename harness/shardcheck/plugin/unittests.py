"""A `unittest.TestCase` with the `world` marker. pytest parametrises none of its tests."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from shardcheck.compat.pytest import is_unittest, new_function
from shardcheck.plugin import items
from shardcheck.plugin.items import PLAN, Plan
from shardcheck.plugin.parametrize import Parametrize
from shardcheck.rank.address import address_of
from shardcheck.rank.unittests import mark_as_unittest_would

_HAS_NO_ARGUMENTS = (
    "pytest gives a unittest.TestCase no arguments. Mark it @pytest.mark.world, and use self.world."
)
_HAS_ITS_OWN_PROCESSES = (
    "this class starts processes of its own, so it cannot simply run on each rank. "
    "Pass --world-adopt, or take its `world` marker away."
)


class UnittestCollector:
    """Turns each distributed unittest method into one test for each backend and size."""

    def __init__(self, parametrize: Parametrize) -> None:
        self._parametrize = parametrize

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if isinstance(collector, pytest.Class) and is_unittest(collector):
            collect = collector.collect
            collector.collect = lambda: [new for node in collect() for new in self._expand(node)]  # type: ignore[method-assign]
        return (yield)

    def _expand(self, test: Any) -> Iterator[pytest.Item]:
        worlds = self._parametrize.worlds(test, [])
        if not worlds:
            yield test
        elif hasattr(test.cls, "MAIN_PROCESS_RANK"):
            pytest.fail(f"{test.nodeid}: {_HAS_ITS_OWN_PROCESSES}", pytrace=False)
        for world in worlds:
            item = new_function(pytest.Function, test.parent, f"{test.name}[{world}]", test.obj)
            mark_as_unittest_would(test, item)
            item.stash[PLAN] = Plan(
                world, items.spec_of(test), address_of(test), items.portable_id(item, world)
            )
            yield item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """Explains the failure of a unittest method that takes `world`.

        Only its failure shows that a method asked for `world` as an argument.
        """
        report = yield
        if is_unittest(item) and call.excinfo and call.excinfo.type is TypeError:
            lacks_world = "required positional argument: 'world'" in str(call.excinfo.value)
            if lacks_world and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("shardcheck", _HAS_NO_ARGUMENTS)
        return report
