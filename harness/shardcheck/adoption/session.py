"""What the pytest session of any rank that runs adopted tests does: it lists them, and skips."""

import sys
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import pytest

from shardcheck.adoption import listing
from shardcheck.adoption.children import device
from shardcheck.adoption.children.log import Log
from shardcheck.adoption.imports import prepare_as_script
from shardcheck.protocol.messages import ListedTest, ListTests, Message, Report, SetUp
from shardcheck.protocol.role import become_adopting_rank
from shardcheck.protocol.triage import Triage
from shardcheck.protocol.wording import error_in
from shardcheck.rank.address import address_of
from shardcheck.rank.collector import NotCollected, SkippedWhole
from shardcheck.rank.fixtures import USES_WORLD
from shardcheck.rank.session import RankSession, When
from shardcheck.translation import Devices

TIMEOUT = 300.0
"""Seconds for a test that no harness has given a limit."""


class AdoptingSession(RankSession):
    """Lists a file's adopted tests. Its subclasses say how one runs."""

    judges_own_groups_as_children = False
    """Whether a group that the rank starts may have its children as members."""

    def __init__(self, devices: Devices, log: Log, *arguments: Any) -> None:
        become_adopting_rank()
        super().__init__(*arguments)
        self._devices, self._log = devices, log
        device.record(log, devices, self._recorder, joins=self.judges_own_groups_as_children)
        self._listed: dict[pytest.Item, list[ListedTest]] = {}

    @abstractmethod
    def _describe(self, item: pytest.Function) -> Iterable[ListedTest]: ...

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            prepare_as_script(collector.path)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, pytest.Function):
                self._listed[item] = list(self._describe(item))

    def _answer(self, request: Message) -> Report:
        if isinstance(request, Triage):
            self._log.settings.triage = request
        if not isinstance(request, ListTests):
            return super()._answer(request)
        self._collect([request.path])
        try:
            items = self._collector.collect(request.path).values()
        except SkippedWhole as reason:
            return Report("skipped", str(reason))
        except (NotCollected, pytest.UsageError) as error:
            lack = self._devices.lack_behind(error_in(str(error)))
            return Report("skipped", lack) if lack else Report("uncollected", str(error))
        tests = [test for item in items for test in self._listed.get(item, ())]
        plain = {test.address for test in tests if test.kind != "harness"}
        ours = any(item.stash[USES_WORLD] and address_of(item) in plain for item in items)
        if ours:  # Its other tests are meant for pytest's own process.
            tests = [test for test in tests if test.kind == "harness"]
        return Report("passed", listed=tests, has_others=ours)

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        super()._begin(item, request)
        assert isinstance(item, pytest.Function)
        sys.modules[item.module.__name__] = item.module  # Not a namesake's, for pickle's sake.
        self._devices.lacked = ""

    def _phase(self, item: pytest.Item, hooks: Any, when: When, **arguments: Any) -> Report:
        report, devices = super()._phase(item, hooks, when, **arguments), self._devices
        if lack := devices.lack_behind(f"{report.message} {report.traceback}"):
            report = Report("skipped", lack, skips_all=True)
        if report.outcome == "skipped":
            report.where = f"{item.path}:{listing.line_of(item) + 1}"
        if when == "call" and not devices.is_host:
            report.touched_device = devices.touched
        return report
