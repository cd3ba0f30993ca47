"""A rank's pytest session, for tests whose harness has a parent and children."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest

from shardcheck.adapters import listing
from shardcheck.adapters.adapter import Shape
from shardcheck.adapters.imports import prepare_as_script
from shardcheck.adapters.launcher import Launcher
from shardcheck.adapters.registry import ADAPTERS, adapter_for
from shardcheck.compat.pytest import evaluate_xfail
from shardcheck.protocol.messages import ListedTest, ListTests, Message, Report, SetUp
from shardcheck.protocol.role import become_adopting_rank
from shardcheck.rank.collector import NotCollected, SkippedWhole
from shardcheck.rank.session import RankSession, When


class AdoptedSession(RankSession):
    """Only rank 0 runs pytest's fixtures and hooks. The others wait to be launched."""

    def __init__(self, launcher: Launcher, *arguments: Any) -> None:
        become_adopting_rank()
        super().__init__(*arguments)
        self._launcher, self._devices = launcher, launcher.devices
        self._recorder.vet = self._devices.refuse_what_is_lacking
        self._adapters = {adapter: adapter(launcher) for adapter in ADAPTERS}
        self._listed: dict[pytest.Item, list[ListedTest]] = {}

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            prepare_as_script(collector.path)

    def _answer(self, request: Message) -> Report:
        if not isinstance(request, ListTests):
            return super()._answer(request)
        self._collect([request.path])
        try:
            items = self._collector.collect(request.path).values()
        except SkippedWhole as reason:
            return Report("skipped", str(reason))
        except (NotCollected, pytest.UsageError) as error:
            return Report("uncollected", str(error))
        others = [item for item in items if item not in self._listed]
        if request.others:
            functions = [item for item in others if isinstance(item, pytest.Function)]
            tests = [listing.describe(item, Shape(1, 1)) for item in functions]
        else:
            tests = [test for item in items for test in self._listed.get(item, ())]
        return Report("passed", listed=tests, has_others=bool(others))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        for item in items:
            if kind := adapter_for(getattr(item, "cls", None)):
                adapter = self._adapters[kind]
                shapes = list(adapter.adopt(item))
                self._listed[item] = [listing.describe(item, shape, adapter) for shape in shapes]

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        super()._begin(item, request)
        assert isinstance(item, pytest.Function)
        sys.modules[item.module.__name__] = item.module  # Not a namesake's, for pickle's sake.
        launcher = self._launcher
        launcher.isolation, launcher.item, launcher.size = self._isolation, item, request.size
        launcher.failed_thread = self._devices.lacked = ""

    def _perform(self, item: pytest.Item, when: When, run: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self._devices.touched = False
        if when == "teardown" and not self._ending.has_failed:
            self._launcher.end_children()
        if self._world.rank == 0:
            with self._launcher.parent(when):
                super()._perform(item, when, run)
        else:
            evaluate_xfail(item)
            super()._perform(item, when, partial(self._launcher.serve, when))

    def _phase(self, item: pytest.Item, hooks: Any, when: When, **arguments: Any) -> Report:
        report, devices = super()._phase(item, hooks, when, **arguments), self._devices
        if lack := devices.lack_behind(f"{report.message} {report.traceback}"):
            report = Report("skipped", lack, skips_all=True)
        if report.outcome == "skipped":
            report.where = f"{item.path}:{listing.line_of(item) + 1}"
        if when == "call" and not devices.is_host:
            report.touched_device = devices.touched
        report.idle = not self._launcher.took_part
        report.thread = self._launcher.failed_thread if when == "call" else ""
        return report

    def _clean_up(self, following: pytest.Item | None) -> list[str]:
        self._launcher.end_test(following)
        leaks, self._launcher.leaks = self._launcher.leaks, []
        leaks += super()._clean_up(following)
        return leaks or self._launcher.memory_left()
