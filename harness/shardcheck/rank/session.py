"""The rank's pytest session: each phase of a test runs when pytest's own process says so."""

import faulthandler
import pdb
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any, Literal

import pytest
import torch.distributed as dist

from shardcheck import compat
from shardcheck.launch.scratch import temporary_folders_in
from shardcheck.oracle import scoring
from shardcheck.plugin.fixtures import SHARED_FOLDER, WORLD
from shardcheck.protocol import Endpoints, Message, Report
from shardcheck.rank import reports, snapshots
from shardcheck.rank.collector import Collector, NotCollected
from shardcheck.rank.debugger import Debugger
from shardcheck.rank.hygiene import Hygiene
from shardcheck.trace import Recorder, other_threads
from shardcheck.world import World

Phase = Literal["setup", "call", "teardown"]


class RankSession:
    def __init__(
        self,
        endpoints: Endpoints,
        world: World,
        store: dist.Store,
        recorder: Recorder,
        plan: Message,
    ) -> None:
        self.began = False
        self._endpoints, self._channel = endpoints, endpoints.channel
        self._world, self._store, self._recorder = world, store, recorder
        self._basetemp = Path(plan["basetemp"])
        self._worker = plan["worker"]
        self._debugger = Debugger(self._channel, world.rank)
        self._raised: pytest.ExceptionInfo[Any] | None = None
        self._last = Report("passed")
        self._failed_subtest: Report | None = None
        self._warnings: list[Message] = []
        self._snapshots: list[list[Any]] = []
        snapshots.intercept(self._snapshots)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        with temporary_folders_in(self._endpoints.folder):
            return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.stash[WORLD] = self._world
        if self._worker:  # For xdist's `worker_id` and `testrun_uid` fixtures.
            session.config.workerinput = self._worker  # type: ignore[attr-defined]
        self._session = session
        self._collector = Collector(session)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self.began = True
        faulthandler.enable(self._endpoints.stacks)  # A vendor or a conftest may have moved it.
        pdb.set_trace = self._debugger.set_trace
        compat.print_freed_tensors_safely()
        self._hygiene = Hygiene(self._world, self._store)
        session.config.pluginmanager.register(self._hygiene)
        self._send(Report("passed"))
        while (order := self._next_order())["kind"] != "exit":
            match order["kind"]:
                case "collect":
                    self._send(self._collect(order["paths"]))
                case "setup":
                    self._run(order)
                case "release":
                    self._send(self._release(order["next"]))
        return True

    def _next_order(self) -> Message:
        while (order := self._channel.receive())["kind"] == "debug":
            if self._raised:
                self._debugger.post_mortem(self._raised.tb)
            self._send(Report("passed"))
        return order

    def _send(self, report: Report) -> None:
        report.threads = other_threads()
        self._channel.send("report", report=report.as_message())

    def _collect(self, paths: list[str]) -> Report:
        """A file that fails here is reported by the tests that need it."""
        for path in paths:
            with (
                self._hygiene.importing(path),
                temporary_folders_in(self._endpoints.folder),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")  # pytest's own process has shown these.
                try:
                    self._collector.collect(path)
                except (NotCollected, pytest.UsageError):
                    continue
        return Report("passed")

    def _find(self, address: list[str] | None) -> pytest.Item | None:
        try:
            return self._collector.find(*address) if address else None
        except (NotCollected, pytest.UsageError):
            return None

    def _run(self, order: Message) -> None:
        try:
            item = self._collector.find(*order["test"])
        except (NotCollected, pytest.UsageError) as error:
            self._send(Report("uncollected", str(error)))
            return
        item.config.stash[SHARED_FOLDER] = self._basetemp / f"shared{order['serial']}"
        scoring.begin(order["tolerance"])
        self._hygiene.before(order["test"][0], order["serial"])
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=self._find(order["next"]))
        report = self._last
        self._recorder.forget()
        report.leaks = self._hygiene.after()
        report.warnings, self._warnings = self._warnings, []
        report.worst_error, report.tolerance_used = scoring.worst()
        self._send(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Function, nextitem: pytest.Item | None) -> bool:
        hooks = item.ihook
        if not item._request:  # It has run here before.
            item._initrequest()
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._send(self._phase(item, hooks, "setup"))
        if (order := self._next_order())["kind"] == "call":
            self._send(self._phase(item, hooks, "call"))
            order = self._next_order()
        following = nextitem if order["keep"] else None
        self._last = self._phase(item, hooks, "teardown", nextitem=following)
        item._request, item.funcargs = False, None  # type: ignore[assignment]
        item._report_sections.clear()
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _phase(self, item: pytest.Item, hooks: Any, when: Phase, **arguments: Any) -> Report:
        hook = getattr(hooks, f"pytest_runtest_{when}")
        call = pytest.CallInfo.from_call(lambda: hook(item=item, **arguments), when)
        made = hooks.pytest_runtest_makereport(item=item, call=call)
        report = reports.summarise(item, call, made)
        if self._failed_subtest and report.outcome != "failed":
            report = self._failed_subtest
        self._failed_subtest, self._raised = None, call.excinfo if made.failed else None
        report.snapshots, self._snapshots[:] = self._snapshots[:], []
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        yield
        try:
            self._world.backend.finish_phase()
        except Exception as error:  # It belongs to no line of ours.
            raise pytest.fail.Exception(f"{type(error).__name__}: {error}", pytrace=False) from None

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def _release(self, address: list[str] | None) -> Report:
        """Tear down what was kept for a test that will not come."""
        state = self._session._setupstate
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(self._find(address)), "teardown"
        )
        if call.excinfo is None:
            return Report("passed", leaks=self._hygiene.after())
        text = str(call.excinfo.getrepr(style="short", chain=True))
        return Report("failed", call.excinfo.exconly(), traceback=text)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not self._failed_subtest:  # Only subtests are logged on a rank.
            self._failed_subtest = reports.failure(report, None, Path())

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < 100:
            self._warnings.append(reports.describe_warning(warning_message))
