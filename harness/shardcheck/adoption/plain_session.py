"""A rank's pytest session, for tests that use no harness.

The rank stands for pytest's own process, or for one of those that torchrun would start.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch.distributed as dist

from shardcheck.adoption import listing
from shardcheck.adoption.adapters.adapter import Requirements
from shardcheck.adoption.adapters.registry import adapter_for
from shardcheck.adoption.session import TIMEOUT, AdoptingSession
from shardcheck.compat import c10d
from shardcheck.protocol.messages import Adopts, ListedTest, Report, SetUp
from shardcheck.rank.isolation import NoIsolation
from shardcheck.rank.session import When

_AGENT = "TORCHELASTIC_USE_AGENT_STORE"


class PlainSession(AdoptingSession):
    """Nothing is put back between tests, since a group or a pool of theirs may be meant to last."""

    judges_own_groups_as_children = True

    def _isolate(self) -> NoIsolation:
        return NoIsolation()

    def _describe(self, item: pytest.Function) -> Iterator[ListedTest]:
        kind: Adopts = "harness" if adapter_for(item.cls) else "torchrun"
        yield listing.describe(
            item, kind, Requirements(self._world.size, self._world.size, TIMEOUT)
        )

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        super()._begin(item, request)
        self._devices.touched = False

    def _wait_for_the_device(self) -> None:
        __tracebackhide__ = True
        if self._devices.touched:  # A process that has started CUDA cannot fork.
            super()._wait_for_the_device()


class TorchrunSession(PlainSession):
    """Every rank runs the whole test, and starts the group itself."""

    judges_own_groups_as_children = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._port, self._pid = int(os.environ["MASTER_PORT"]), os.getpid()
        self._serial, self._meetings = 0, Counter[int]()
        self._skip: Report | None = None
        c10d.around_rendezvous(self._meet)

    def _meet(
        self,
        original: Callable[..., dist.Store],
        host: str,
        port: int,
        rank: int,
        size: int,
        *rest: Any,
    ) -> dist.Store:
        """One store serves each start of a group, which must not find the last one's keys."""
        if os.getpid() != self._pid:
            return original(host, port, rank, size, *rest)
        os.environ[_AGENT] = "True"
        self._meetings[size] += 1
        name = f"{self._serial}/{size}/{self._meetings[size]}"
        return dist.PrefixStore(name, original(host, self._port, rank, size, *rest))

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        super()._begin(item, request)
        self._serial, self._meetings = request.serial, Counter()

    def _phase(self, item: pytest.Item, hooks: Any, when: When, **arguments: Any) -> Report:
        """A test may be for some ranks only. It is skipped if it is skipped on all."""
        if when == "call" and self._skip:
            return self._skip
        report = super()._phase(item, hooks, when, **arguments)
        report.idle = report.outcome == "skipped"
        self._skip = report if report.idle else None
        return report
