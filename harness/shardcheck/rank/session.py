"""The rank's pytest session: each phase of a test runs when the controller says so."""

import faulthandler
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest
import torch.distributed as dist

from shardcheck.compat.pytest import forget_run, prepare_to_run, tear_down_until
from shardcheck.compat.tensors import print_freed_tensors_safely
from shardcheck.oracle import tolerance
from shardcheck.oracle.kinds import Fact
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import (
    Address,
    Collect,
    InlineSnapshot,
    Message,
    PostMortem,
    RecordedWarning,
    Release,
    Report,
    RunTest,
    SetUp,
    Shutdown,
    TearDown,
)
from shardcheck.protocol.role import on_adopting_rank
from shardcheck.protocol.triage import Triage
from shardcheck.rank import debugger, reports, snapshots
from shardcheck.rank.collector import Collector, NotCollected
from shardcheck.rank.fixtures import SHARED_FOLDER, WORLD
from shardcheck.rank.hints import hints_for
from shardcheck.rank.isolation import Isolation, NoIsolation
from shardcheck.rank.unittests import UnittestRunner
from shardcheck.verdict.asserts import is_device_assert
from shardcheck.world import World
from shardcheck.world.recorder import CollectiveRecorder
from shardcheck.world.threads import busy_threads

When = Literal["setup", "call", "teardown"]


class RankSession:
    """A pytest plugin that takes the place of collection and of the loop over tests."""

    def __init__(
        self,
        endpoints: Endpoints,
        world: World,
        store: dist.Store,
        basetemp: Path,
        xdist_worker: dict[str, Any],
    ) -> None:
        self.began = False
        self._endpoints, self._channel = endpoints, endpoints.channel
        self._world, self._store = world, store
        self._basetemp, self._xdist_worker = basetemp, xdist_worker
        self._recorder = CollectiveRecorder(endpoints.journal, world.backend)
        self._raised: pytest.ExceptionInfo[Any] | None = None
        self._ending, self._teardown = TearDown(False, False), Report("passed")
        self._kept_for: pytest.Item | None = None
        self._failed_subtest: Report | None = None
        self._checker: Any = None
        self._warnings: list[RecordedWarning] = []
        self._snapshots: list[InlineSnapshot] = []
        snapshots.intercept(self._snapshots)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.stash[WORLD] = self._world
        if self._xdist_worker:  # For xdist's `worker_id` and `testrun_uid` fixtures.
            session.config.workerinput = self._xdist_worker  # type: ignore[attr-defined]
        self._session = session
        self._collector = Collector(session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.began = True
        faulthandler.enable(self._endpoints.stacks)  # A vendor or a conftest may have moved it.
        debugger.connect_debuggers(self._channel, self._world.rank)
        print_freed_tensors_safely()
        self._isolation = self._isolate()
        for plugin in (self._isolation, UnittestRunner(gives_world=not on_adopting_rank())):
            session.config.pluginmanager.register(plugin)
        self._send(Report("passed"))
        while (request := self._next_request()) != Shutdown():
            self._send(self._answer(request))
        return True

    def _isolate(self) -> NoIsolation:
        return Isolation(self._world, self._store)

    def _answer(self, request: Message) -> Report:
        match request:
            case Collect(paths):
                return self._collect(paths)
            case Triage():
                from shardcheck.triage.checker import Checker

                self._checker = Checker(self._world.backend, request, self._channel.send)
                self._checker.start()
                return Report("passed")
            case SetUp():
                return self._run(request)
            case Release(next_test):
                return self._release(next_test)
        raise TypeError(f"a rank between tests cannot answer {request!r}")

    def _next_request(self) -> Message:
        while isinstance(request := self._channel.receive(), PostMortem):
            if self._raised:
                debugger.post_mortem(self._raised.tb)
            self._send(Report("passed"))
        return request

    def _send(self, report: Report) -> None:
        if self._checker:
            self._checker.report()
        report.threads = len(busy_threads())
        self._channel.send(report)

    def _collect(self, paths: list[str]) -> Report:
        """A file that fails here is reported by the tests that need it."""
        for path in paths:
            with self._isolation.importing(path), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The controller has shown these.
                with suppress(NotCollected, pytest.UsageError):
                    self._collector.collect(path)
        return Report("passed")

    def _find(self, address: Address | None) -> pytest.Item | None:
        with suppress(NotCollected, pytest.UsageError):
            return self._collector.find(address) if address else None
        return None

    def _run(self, request: SetUp) -> Report:
        """Returns the report of the teardown; the earlier phases send their own."""
        try:
            item = self._collector.find(request.test)
        except (NotCollected, pytest.UsageError) as error:
            return Report("uncollected", str(error))
        self._begin(item, request)
        following = self._find(request.next_test)
        with tolerance.scaled(request.tolerance) as allowed:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        report = self._teardown
        self._recorder.forget()
        report.leaks = self._clean_up(self._kept_for)
        report.warnings, self._warnings = self._warnings, []
        report.worst_error, report.tolerance_used = allowed.worst_error, allowed.used
        report.remarks = allowed.remarks
        return report

    def _begin(self, item: pytest.Item, request: SetUp) -> None:
        item.config.stash[SHARED_FOLDER] = self._basetemp / f"shared{request.serial}"
        self._isolation.before(item.nodeid, request.test.path, request.serial)

    def _clean_up(self, following: pytest.Item | None) -> list[str]:
        """Returns the leaks."""
        return self._isolation.after()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function, nextitem: pytest.Item | None) -> bool:
        prepare_to_run(item)
        hooks = item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._send(self._phase(item, hooks, "setup"))
        if isinstance(request := self._next_request(), RunTest):
            self._send(self._phase(item, hooks, "call"))
            request = self._next_request()
        self._ending = request if isinstance(request, TearDown) else TearDown(False, True)
        self._kept_for = nextitem if self._ending.keep_fixtures else None
        self._teardown = self._phase(item, hooks, "teardown", nextitem=self._kept_for)
        forget_run(item)
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _phase(self, item: pytest.Item, hooks: Any, when: When, **arguments: Any) -> Report:
        hook = partial(getattr(hooks, f"pytest_runtest_{when}"), item=item, **arguments)
        call = pytest.CallInfo.from_call(lambda: self._perform(item, when, hook), when)
        made = hooks.pytest_runtest_makereport(item=item, call=call)
        report = reports.summarise(item, call, made)
        if self._failed_subtest and report.outcome != "failed":
            self._failed_subtest.pytest_report = report.pytest_report
            report = self._failed_subtest
        if report.outcome == "failed":
            facts: dict[Fact, Any] = {
                Fact.DESTROYED_GROUPS: self._isolation.destroyed_by,
                Fact.DESTROYED_GROUPS_STILL_HELD: self._isolation.destroyed_but_held(),
            }
            hints = hints_for(call.excinfo and call.excinfo.value, report.message, facts)
            report.traceback = "\n".join([report.traceback, *hints])
        self._failed_subtest, self._raised = None, call.excinfo if made.failed else None
        report.snapshots, self._snapshots[:] = self._snapshots[:], []
        return report

    def _perform(self, item: pytest.Item, when: When, run: Callable[[], object]) -> None:
        __tracebackhide__ = True
        try:
            run()
            self._wait_for_the_device()
        except Exception as error:
            if is_device_assert(str(error)):
                self._channel.send(reports.poisoned(item, error))
            raise

    def _wait_for_the_device(self) -> None:
        __tracebackhide__ = True
        try:
            self._world.backend.finish_phase()
        except Exception as error:  # It belongs to no line of ours.
            if is_device_assert(str(error)):  # A mark may expect its type.
                raise
            raise pytest.fail.Exception(f"{type(error).__name__}: {error}", pytrace=False) from None

    def _release(self, next_test: Address | None) -> Report:
        """Tear down what was kept for a test that will not come."""
        following = self._find(next_test)
        call = pytest.CallInfo.from_call(
            partial(tear_down_until, self._session, following), "teardown"
        )
        if call.excinfo is None:
            return Report("passed", leaks=self._clean_up(following))
        text = str(call.excinfo.getrepr(style="short", chain=True))
        return Report("failed", call.excinfo.exconly(), traceback=text)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not self._failed_subtest:  # Only subtests are logged on a rank.
            self._failed_subtest = reports.failure(report, None, Path())

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < 100:
            self._warnings.append(reports.describe_warning(warning_message))
