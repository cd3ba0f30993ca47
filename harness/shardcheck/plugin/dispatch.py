"""Runs each phase of a distributed test on its ranks, in place of running it here.

The rest of pytest's protocol is untouched, so skip marks, reruns and reporters work as ever.
"""

import itertools
import os
import sys
from collections.abc import Generator
from functools import partial
from typing import Any, NoReturn

import pytest

from shardcheck.launch.limits import why_too_large
from shardcheck.launch.pool import Pool
from shardcheck.launch.pools import CannotStart, Pools
from shardcheck.plugin.attempt import Attempt
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.failure import Failure
from shardcheck.plugin.items import PLAN
from shardcheck.plugin.runtime import Runtime
from shardcheck.protocol import Message
from shardcheck.verdict.judge import Verdict, judge

_TEMPORARY_FOLDERS = {"tmp_path", "tmp_path_factory", "tmpdir", "tmpdir_factory", "world_tmp_path"}


class Dispatch:
    def __init__(self, runtime: Runtime, collected: list[pytest.Item]) -> None:
        self._runtime, self._config, self._options = runtime, runtime.config, runtime.options
        self._terminal = Terminal(self._config)
        streams = self._config.getoption("capture", "no") == "no"
        leases = runtime.shared_folder
        self._pools = Pools(runtime.place, self._describe_session, self._terminal, streams, leases)
        self._attempt: Attempt | None = None
        self._verdict: Verdict | None = None
        self._successors: dict[pytest.Item, pytest.Item] = {}
        self._hopeless: dict[object, str] = {}
        self._serials = itertools.count(1)
        self._keeps_folders = False
        self._interrupted = False
        for item in collected:
            item.setup = partial(self._set_up, item)  # type: ignore[method-assign]
            item.runtest = partial(self._call, item)  # type: ignore[method-assign]
        self._pdb = self._config.pluginmanager.get_plugin("pdbinvoke")
        if self._pdb:
            self._config.pluginmanager.unregister(self._pdb)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        distributed = [item for item in session.items if PLAN in item.stash]
        if not hasattr(self._config, "workerinput"):  # A worker learns only its next test.
            self._successors = dict(itertools.pairwise(distributed))
        self._keeps_folders = any(
            _TEMPORARY_FOLDERS.intersection(getattr(item, "fixturenames", ()))
            for item in distributed
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if hasattr(self._config, "workerinput") and nextitem and PLAN in nextitem.stash:
            self._successors = {item: nextitem}
        return (yield)

    def _is_alone(self, item: pytest.Item) -> bool:
        spec = item.stash[PLAN].spec
        return spec.fresh or self._options.fresh or not spec.init_group

    def _next_on_pool(self, item: pytest.Item) -> pytest.Item | None:
        following = self._successors.get(item)
        if following is None or self._is_alone(item) or self._is_alone(following):
            return None
        return following if following.stash[PLAN].world == item.stash[PLAN].world else None

    def _set_up(self, item: pytest.Item) -> None:
        self._retire()
        plan, following = item.stash[PLAN], self._next_on_pool(item)
        self._terminal.test = item.nodeid
        pool = self._pool_for(item)
        timeout = (plan.spec.timeout or self._options.timeout) * self._options.timeout_scale
        test, after = plan.address, following and following.stash[PLAN].address
        paths = {address[0] for address in (test, after) if address} - pool.collected
        if paths:  # Apart from the test, so that imports do not count against its time-out.
            pool.collected |= paths
            verdict = judge(pool.step("collect", self._runtime.patience, paths=sorted(paths)))
            if verdict.outcome != "passed":
                self._pools.kill(pool)
                self._refuse(item, (plan.world, test[0]), "the ranks could not import it", verdict)
        self._attempt = Attempt(item, pool, timeout, self._options.logs)
        pool.promised = following
        serial = next(self._serials)
        verdict = self._attempt.run(
            "setup", test=test, next=after, serial=serial, tolerance=plan.tolerance
        )
        if verdict.outcome == "uncollected":
            self._pools.kill(pool)
            self._refuse(item, (plan.world, _function_of(item)), "", verdict)
        self._enact(item, verdict)

    def _pool_for(self, item: pytest.Item) -> Pool:
        plan = item.stash[PLAN]
        start = plan.world, plan.spec.init_group
        for key in (start, (plan.world, plan.address[0]), (plan.world, _function_of(item))):
            if key in self._hopeless:
                self._fail(
                    Verdict("unstarted", f"not run, for the same cause as {self._hopeless[key]}")
                )
        if not self._is_alone(item) and (pool := self._pools.warm(plan.world)):
            if pool.promised not in (None, item):  # A plugin runs tests in an order of its own.
                self._release(pool)
            return pool
        if not self._runtime.launch and (problem := why_too_large(plan.world.size)):
            self._fail(Verdict("unstarted", problem))
        info = next(info for info in self._runtime.backends() if info.name == plan.world.backend)
        patience = self._runtime.patience + plan.world.size
        try:
            return self._pools.start(plan.world, info, plan.spec.init_group, patience)
        except CannotStart as error:
            self._refuse(item, start, f"the group of {plan.world} could not start", error.verdict)

    def _refuse(self, item: pytest.Item, key: object, what: str, verdict: Verdict) -> NoReturn:
        """Give the cause once. Other tests that it dooms fail at once, and point here."""
        self._hopeless[key] = item.nodeid
        verdict.outcome, verdict.culprit = "unstarted", None
        verdict.message = ": ".join(filter(None, [what, verdict.message]))
        self._fail(verdict)

    def _call(self, item: pytest.Item) -> None:
        assert self._attempt
        self._enact(item, self._attempt.run("call"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        finally:
            if PLAN in item.stash:
                self._tear_down(item)

    def _tear_down(self, item: pytest.Item) -> None:
        attempt, following = self._attempt, self._next_on_pool(item)
        if item.session.shouldfail or item.session.shouldstop:
            following = None
        if attempt is None or attempt.item is not item:
            # It was skipped here, but the ranks may have kept fixtures for it.
            pool = self._pools.warm(item.stash[PLAN].world)
            if pool and pool.promised is item:
                self._attempt = Attempt(item, pool, self._runtime.patience, self._options.logs)
                pool.promised = following
                if following is None or following.parent is not item.parent:
                    after = following and following.stash[PLAN].address
                    self._enact(item, self._attempt.run("teardown", "release", next=after))
        elif attempt.pool.crew.alive:
            lease = attempt.pool.lease
            if attempt.failed or following is None or (lease and lease.is_overdue()):
                attempt.pool.promised = None
            self._enact(item, attempt.run("teardown", keep=attempt.pool.promised is not None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        self._retire()

    def _retire(self) -> None:
        """End the last test's pool, unless it is provably clean and can be kept."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        pool = attempt.pool
        if attempt.failed or (attempt.notes["leaks"] and pool.promised):
            if not attempt.failed:
                self._release(pool)
            self._pools.kill(pool)
        elif (
            attempt.notes["leaks"]
            or self._is_alone(attempt.item)
            or (pool.lease and not pool.promised)
        ):
            self._pools.close(pool)

    def _release(self, pool: Pool) -> None:
        """Tear down the wide fixtures that the ranks were keeping."""
        verdict = judge(pool.step("release", self._runtime.patience, next=None))
        if verdict.outcome != "passed":
            self._runtime.complaints.append(f"a wide fixture's teardown failed: {verdict.text}")

    def _enact(self, item: pytest.Item, verdict: Verdict) -> None:
        self._terminal.finish_lines()
        match verdict.outcome:
            case "failed":
                self._fail(verdict)
            case "skipped":
                self._verdict = verdict
                pytest.skip(verdict.message)
            case "xfailed":
                pytest.xfail(verdict.message)
            case "xpassed" | "xpassed_strict":  # The marker may have been added on the ranks.
                strict = verdict.outcome == "xpassed_strict"
                item.add_marker(pytest.mark.xfail(reason=verdict.message, strict=strict))

    def _fail(self, verdict: Verdict) -> NoReturn:
        self._verdict = verdict
        raise pytest.fail.Exception(verdict.text, pytrace=False) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if PLAN not in item.stash:
            return report
        verdict, self._verdict = self._verdict, None
        if verdict is None and report.failed and call.excinfo:  # pytest-timeout, for one.
            stacks = self._attempt.pool.last_stacks if self._attempt else []
            verdict = Verdict(
                "failed", call.excinfo.exconly(), evidence=stacks or [report.longreprtext]
            )
        elif verdict is None and report.failed:  # A strict xfail that passed.
            verdict = Verdict("failed", report.longreprtext)
        if verdict and verdict.outcome == "unstarted":  # No xfail expects a test that never ran.
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if verdict and report.failed:
            report.longrepr = Failure(item, verdict, self._options)  # type: ignore[assignment]
        elif verdict and verdict.outcome == "skipped" and verdict.where:
            path, _, line = verdict.where.rpartition(":")
            report.longrepr = (path, int(line), f"Skipped: {verdict.message}")
        plan, attempt = item.stash[PLAN], self._attempt
        report.world = {  # type: ignore[attr-defined]
            "test": [plan.id, plan.world.backend, plan.world.size],
            "cause": verdict.message if verdict else "",
            "culprit": verdict.culprit if verdict else None,
            "expectations": plan.expectations,
            **(attempt.notes if attempt and call.when == "teardown" else {}),
        }
        return report

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        if self._pdb is None:
            return
        if PLAN not in node.stash:
            self._pdb.pytest_exception_interact(node, call, report)
            return
        writer, rank = self._config.get_terminal_writer(), report.world["culprit"]
        writer.line()
        report.toterminal(writer)
        if rank is None or self._attempt is None:
            writer.sep(">", "no rank has an exception to debug")
            return
        writer.sep(">", f"entering PDB on rank {rank}")
        test, self._terminal.test = self._terminal.test, ""  # Between phases nothing is captured.
        self._attempt.pool.debug(rank)
        self._terminal.test = test

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        for pool in self._pools.all():
            if self._interrupted or self._attempt or len(pool.crew.alive) < pool.size:
                self._pools.kill(pool)
            elif pool.promised:
                self._release(pool)
        self._pools.close(*self._pools.all())

    def _describe_session(self) -> Message:
        """What a rank needs to run a session like this one."""
        config, basetemp = self._config, None
        if self._keeps_folders:
            basetemp = str(config._tmp_path_factory.mktemp("world"))  # type: ignore[attr-defined]
        worker = getattr(config, "workerinput", {})
        # pytest finds its root by which arguments exist as files, and this run creates some.
        root = [f"--rootdir={config.rootpath}"]
        if config.inipath:
            root += ["-c", str(config.inipath)]
        return {
            "arguments": [*root, *config.invocation_params.args],
            "argv": sys.argv,
            "folder": str(config.invocation_params.dir),
            "basetemp": basetemp,
            "worker": {
                key: worker[key] for key in ("workerid", "workercount", "testrunuid") if worker
            },
            "coverage": _coverage_settings(config),
        }


def _function_of(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


def _coverage_settings(config: pytest.Config) -> Message | None:
    """Ranks write data files beside pytest-cov's own, and it combines them."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return None
    return {
        "data_file": os.path.join(config.invocation_params.dir, controller.cov.config.data_file),
        "source": controller.cov_source,
        "branch": controller.cov_branch,
        "config_file": controller.cov_config,
    }
