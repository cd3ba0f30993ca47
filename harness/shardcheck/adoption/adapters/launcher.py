"""The seam between a harness and the ranks.

Other harnesses run a test's set-up in a parent process, which starts new children for its body.
Here rank 0 is the parent. Where it would start children, it has each rank act as one, itself too.
"""

import os
import pickle
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist

from shardcheck.adoption.namespaces import Namespaces
from shardcheck.compat import c10d
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import MayExit
from shardcheck.rank.isolation import Isolation
from shardcheck.translation import Devices
from shardcheck.world import World

SKIPS = (unittest.SkipTest, pytest.skip.Exception)
Child = Callable[[pytest.Function, int], None]
"""Is given the test and its rank. It crosses to the other ranks as a pickle."""


@dataclass
class Launch:
    """What the parent asks of its children."""

    child: Child
    size: int
    environment: dict[str, str | None]
    """How the parent's variables differ from those that it started with."""
    folder: str = field(default_factory=os.getcwd)
    exit_codes: list[int] | None = field(default_factory=list)
    """The codes with which a child process may exit. None allows any."""
    lasts: bool = False
    """Whether the children go on to serve the class's next test."""
    renews: tuple[str, ...] = ()
    """The packages whose globals are put back afterwards."""


class HarnessLauncher:
    """Stands in, on one rank, for the harness's way to start its processes."""

    isolation: Isolation
    item: pytest.Function
    size: int
    """The size that the running test's id gives."""

    def __init__(self, world: World, devices: Devices, channel: Channel) -> None:
        self.world, self.devices, self._channel = world, devices, channel
        self.leaks: list[str] = []
        self.failed_thread = ""
        """The rank that failed, where ranks are threads."""
        self.took_part = False
        self._variables = dict(os.environ)
        self._when, self._is_awaited = "", False
        self._allocated: int | None = None
        self._has_children = False
        self._at_class_end: list[Callable[[], object]] = []

    def environment(self) -> dict[str, str | None]:
        before, now = self._variables, os.environ
        return {
            name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)
        }

    @contextmanager
    def parent(self, when: str) -> Iterator[None]:
        """Lets rank 0 act as the harness's parent process during one phase."""
        self._when, self._is_awaited = when, when != "teardown" and self.world.size > 1
        self.took_part = True
        try:
            yield
        finally:
            if self._is_awaited:
                self._share(None)

    def serve(self, when: str) -> None:
        """Serves one phase of a test on a rank other than 0, by running what rank 0 launches."""
        __tracebackhide__ = True
        self._when, self.took_part = when, False
        while when != "teardown" and (launch := self._share(None)):
            self._take_part(launch)
            if when == "call":
                return

    def launch(self, launch: Launch) -> None:
        """Starts a function on the ranks, from rank 0.

        In a test's call it returns once this rank's part is done.
        """
        __tracebackhide__ = True
        if launch.size > self.world.size:
            pytest.fail(
                f"it starts {launch.size} processes, but its class asked for {self.world.size} "
                "when it was collected. Its world size must not depend on its set-up.",
                pytrace=False,
            )
        if self.world.size > 1:
            if not self._is_awaited:
                raise self.devices.no_counterpart("starting a test's processes a second time")
            self._share(launch)
        self._is_awaited = False
        self._take_part(launch)
        self._is_awaited = self._when == "setup" and self.world.size > 1

    def _share(self, launch: Launch | None) -> Launch | None:
        """Rank 0's. Each rank unpickles it only after all have it, so that an error hangs none."""
        try:
            data = pickle.dumps(launch)
        except Exception as error:
            raise TypeError(f"the test's arguments cannot be sent to its ranks: {error}") from error
        shared = self.world.exchange(torch.frombuffer(bytearray(data), dtype=torch.uint8))[0]
        return pickle.loads(shared.numpy().tobytes()) if self.world.rank else launch

    def _take_part(self, launch: Launch) -> None:
        __tracebackhide__ = True
        self._has_children, skip = not launch.lasts, None
        try:
            if self.world.rank < launch.size:
                self.took_part = True
                if launch.exit_codes != []:
                    self._channel.send(MayExit(launch.exit_codes))
                with self._as_a_new_process(launch):
                    launch.child(self.item, self.world.rank)
        except SKIPS as error:
            if self._when != "setup" or self.devices.lacked:
                raise
            skip = str(error) or "skipped"
        if self._when == "setup":  # What the parent does next may need the children's files.
            skips = self.world.exchange(skip)
            self.end_children()
            for reason in filter(None, skips):
                pytest.skip(reason)

    def end_children(self) -> None:
        """Ends the children once all have returned, as one may still be connecting to another."""
        if self._has_children:
            self._has_children = False
            self._end_groups()
            self.world.exchange(None)  # A store hangs as it ends, if the parent removed its folder.

    @contextmanager
    def _as_a_new_process(self, launch: Launch) -> Iterator[None]:
        for name, value in launch.environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        self.devices.touched = False
        if (backend := self.world.backend).has("memory_stats"):
            backend.reset_peak_memory()
            if backend.simulated and not launch.lasts:  # Real libraries keep workspaces.
                self._allocated = backend.memory_allocated()
        namespaces = Namespaces(launch.renews)
        with self.isolation.apart_from_fixtures(kept=launch.lasts):
            os.chdir(launch.folder)
            try:
                yield
            except BaseException as error:
                text = f"{type(error).__name__}: {error} {error.__context__}"
                if launch.lasts or not (isinstance(error, SKIPS) or self.devices.lack_behind(text)):
                    raise  # Ending a group now might hang, and these ranks will be replaced.
                self.leaks += namespaces.renew()
                if self.devices.lacked:  # The other ranks may be waiting for this one.
                    self._end_groups()
                raise
            if not launch.lasts:
                self.leaks += namespaces.renew()

    def _end_groups(self) -> None:
        if c10d.has_default_group():
            dist.destroy_process_group()
        self.world.backend.bind(self.world.device.index or 0)

    def memory_left(self) -> list[str]:
        """Describes the device memory that is still held after garbage has been collected.

        The next test may measure that memory from zero.
        """
        before, self._allocated = self._allocated, None
        left = 0 if before is None else (self.world.backend.memory_allocated() - before) // 2**20
        return [f"left {left} MiB on the device"] if left > 0 else []

    def at_class_end(self, action: Callable[[], object]) -> None:
        self._at_class_end.append(action)

    def end_test(self, following: pytest.Item | None) -> None:
        """What a class's tests share ends with the last of them."""
        if following and following.parent is self.item.parent:
            self.world.backend.bind(self.world.device.index or 0)
            return
        while self._at_class_end:
            self._at_class_end.pop()()
        self._end_groups()
        self.isolation.stop_keeping()
