"""A rank's pytest session, for tests whose harness has a parent and children."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest

from shardcheck.adoption import listing
from shardcheck.adoption.adapters.adapter import Requirements
from shardcheck.adoption.adapters.launcher import HarnessLauncher
from shardcheck.adoption.adapters.registry import ADAPTERS, adapter_for
from shardcheck.adoption.session import TIMEOUT, AdoptingSession
from shardcheck.compat.pytest import evaluate_xfail
from shardcheck.protocol.messages import ListedTest, Report, SetUp
from shardcheck.rank.isolation import Isolation
from shardcheck.rank.session import When


class HarnessSession(AdoptingSession):
    """Runs tests that start their ranks through another harness.

    Only rank 0 runs pytest's fixtures and hooks. The others wait to be launched.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._launcher = HarnessLauncher(self._world, self._devices, self._channel)
        self._adapters = {adapter: adapter(self._launcher) for adapter in ADAPTERS}

    def _isolate(self) -> Isolation:
        self._launcher.isolation = Isolation(self._world, self._store)
        return self._launcher.isolation

    def _describe(self, item: pytest.Function) -> Iterator[ListedTest]:
        if kind := adapter_for(item.cls):
            for shape in (adapter := self._adapters[kind]).adopt(item):
                yield listing.describe(item, "harness", shape, adapter)
        else:
            yield listing.describe(item, "plain", Requirements(1, 1, TIMEOUT))

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        super()._begin(item, request)
        assert isinstance(item, pytest.Function)
        launcher = self._launcher
        launcher.item, launcher.size, launcher.failed_thread = item, request.size, ""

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
        report = super()._phase(item, hooks, when, **arguments)
        report.idle = not self._launcher.took_part
        report.thread = self._launcher.failed_thread if when == "call" else ""
        return report

    def _clean_up(self, following: pytest.Item | None) -> list[str]:
        self._launcher.end_test(following)
        leaks, self._launcher.leaks = self._launcher.leaks, []
        leaks += super()._clean_up(following)
        return leaks or self._launcher.memory_left()
