"""Runs each phase of a distributed test on its ranks, in place of running it here.

The rest of pytest's protocol is untouched, so skip marks, reruns and reporters work as ever.
"""

import itertools
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import pytest

from shardcheck.launch.pools import CannotStart
from shardcheck.plugin.attempt import ATTEMPT, Attempt
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.debugging import PostMortems
from shardcheck.plugin.items import DIAGNOSIS, PLAN
from shardcheck.plugin.options import is_set
from shardcheck.plugin.reporting import Reporting, raise_as_outcome
from shardcheck.plugin.runtime import Runtime
from shardcheck.plugin.schedule import Schedule
from shardcheck.plugin.sessions import PoolSession, Sessions
from shardcheck.plugin.triage import Triager
from shardcheck.protocol.messages import Address, Release, RunTest, SetUp, TearDown
from shardcheck.protocol.triage import Triage
from shardcheck.triage.report import TriageEvidence
from shardcheck.verdict.judge import Verdict

_SLOWER_WHEN_CHECKED = 3


def run_on_ranks(runtime: Runtime, items: list[pytest.Item]) -> None:
    config, terminal = runtime.config, Terminal(runtime.config)
    schedule, sessions = Schedule(config, runtime.options.fresh), Sessions(runtime, terminal)
    runner = Runner(runtime, schedule, sessions, terminal)
    for item in items:
        item.setup = partial(runner.set_up, item)  # type: ignore[method-assign]
        item.runtest = partial(runner.call, item)  # type: ignore[method-assign]
    for plugin in (schedule, sessions, runner, Reporting(runtime.options)):
        config.pluginmanager.register(plugin)
    if pdb := config.pluginmanager.get_plugin("pdbinvoke"):
        config.pluginmanager.unregister(pdb)
        config.pluginmanager.register(PostMortems(pdb, terminal))


class Runner:
    """Sends a test's phases to its pool, and then decides whether the pool may serve another."""

    def __init__(
        self, runtime: Runtime, schedule: Schedule, sessions: Sessions, terminal: Terminal
    ) -> None:
        self._runtime, self._options = runtime, runtime.options
        self._schedule, self._sessions, self._terminal = schedule, sessions, terminal
        self._attempt: Attempt | None = None
        self._serials = itertools.count(1)
        self._interrupted = False
        self._triager = Triager(runtime, self._rerun)
        self._early_teardown: Verdict | None = None

    def set_up(self, item: pytest.Item) -> None:
        self._end_attempt()
        self._terminal.test = item.nodeid
        try:
            verdict = self._set_up(item)
        except CannotStart as error:
            verdict = error.verdict
        self._conclude(item, self._explained(item, verdict))

    def _set_up(self, item: pytest.Item) -> Verdict:
        plan, following = item.stash[PLAN], self._schedule.next_on_pool(item)
        session = self._sessions.ready_for(item, following, self._schedule.needs_own_pool(item))
        attempt = self._begin_attempt(item, session, self._timeout(item))
        session.kept_for, session.pool.label = following, item.nodeid
        serial = next(self._serials)
        request = SetUp(plan.address, _address(following), serial, plan.tolerance, plan.world.size)
        verdict = attempt.run("setup", request)
        if verdict.outcome == "uncollected":
            self._sessions.not_collected(item, session, verdict)
        return verdict

    def _timeout(self, item: pytest.Item) -> float:
        plan, options = item.stash[PLAN], self._options
        its_harnesses = plan.adopted and not is_set(item.config, "timeout") and plan.adopted.timeout
        scale = options.timeout_scale * self._runtime.slowness(plan.pool)
        return (plan.spec.timeout or its_harnesses or options.timeout) * scale

    def call(self, item: pytest.Item) -> None:
        self._conclude(item, self._explained(item, item.stash[ATTEMPT].run("call", RunTest())))

    def _explained(self, item: pytest.Item, verdict: Verdict) -> Verdict:
        """Reruns a failed test. It stays failed, unless an expectation allows what that shows."""
        if verdict.outcome != "failed" or not self._triager.wants(item, verdict):
            return verdict
        self._early_teardown = self._tear_down(item)  # A rerun needs its files and its devices.
        self._sessions.pools.kill(item.stash[ATTEMPT].session.pool)
        try:
            diagnosis = item.stash[DIAGNOSIS] = self._triager.diagnose(item, verdict)
        except pytest.fail.Exception as error:  # From pytest-timeout.
            return replace(verdict, evidence=[*verdict.evidence, f"triage: cut short by {error}"])
        for entry in item.stash[PLAN].allowances:
            if entry.allows(diagnosis.cause, bool(diagnosis.flaky)):
                diagnosis.allowed_by = str(entry)
                return Verdict("xfailed", entry.reason)
        return replace(verdict, evidence=[*verdict.evidence, *diagnosis.lines])

    def _rerun(self, item: pytest.Item, triage: Triage | None, evidence: TriageEvidence) -> Verdict:
        """Runs a test again on new ranks, which then end."""
        plan, timeout = item.stash[PLAN], self._timeout(item)
        try:
            session = self._sessions.ready_for(item, None, new=True)
        except CannotStart as error:
            return error.verdict
        try:
            if triage:
                session.pool.run(triage, self._runtime.start_timeout)
                timeout = (
                    max(timeout * _SLOWER_WHEN_CHECKED, 20) if not triage.announces else timeout
                )
            attempt = Attempt(item, session, timeout, [], evidence)
            request = SetUp(
                plan.address, None, next(self._serials), plan.tolerance, plan.world.size
            )
            if (verdict := attempt.run("setup", request)).outcome == "passed":
                verdict = attempt.run("call", RunTest())
            if session.pool.job.alive:
                attempt.run("teardown", TearDown(False, attempt.failed))
            return verdict
        finally:
            self._sessions.pools.kill(session.pool)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        finally:
            early, self._early_teardown = self._early_teardown, None
            if PLAN in item.stash and (verdict := early or self._tear_down(item)):
                self._conclude(item, verdict)

    def _tear_down(self, item: pytest.Item) -> Verdict | None:
        attempt, following = item.stash.get(ATTEMPT, None), self._schedule.next_on_pool(item)
        if item.session.shouldfail or item.session.shouldstop:
            following = None
        if attempt is None:
            self._release_after_skip(item, following)
        elif attempt.session.pool.job.alive:
            session, lease = attempt.session, attempt.session.pool.lease
            if attempt.must_replace_ranks or following is None or (lease and lease.is_overdue()):
                session.kept_for = None
            verdict = attempt.run(
                "teardown", TearDown(bool(session.kept_for), bool(attempt.failed))
            )
            if attempt.spoils_pool and session.kept_for and session.pool.job.alive:
                session.kept_for = None  # Now, so that what fails in them has a test to fail.
                released = attempt.run("teardown", Release(None))
                verdict = released if verdict.outcome == "passed" else verdict
            return verdict
        return None

    def _release_after_skip(self, item: pytest.Item, following: pytest.Item | None) -> None:
        """Releases the fixtures that the ranks kept for a test which was then skipped here."""
        session = self._sessions.warm(item.stash[PLAN].pool)
        if session and session.kept_for is item:
            attempt = self._begin_attempt(item, session, self._runtime.start_timeout)
            session.kept_for = following
            if following is None or following.parent is not item.parent:
                self._conclude(item, attempt.run("teardown", Release(_address(following))))

    def _conclude(self, item: pytest.Item, verdict: Verdict) -> None:
        self._terminal.finish_lines()
        raise_as_outcome(item, verdict)

    def _begin_attempt(self, item: pytest.Item, session: PoolSession, timeout: float) -> Attempt:
        self._attempt = item.stash[ATTEMPT] = Attempt(item, session, timeout, self._options.logs)
        return self._attempt

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        self._end_attempt()

    def _end_attempt(self) -> None:
        """End the last test's pool, unless it is provably clean and can be kept."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        del attempt.item.stash[ATTEMPT]
        session, pool = attempt.session, attempt.session.pool
        if attempt.must_replace_ranks:
            self._sessions.pools.kill(pool)
        elif (
            attempt.spoils_pool
            or self._schedule.needs_own_pool(attempt.item)
            or (pool.lease and not session.kept_for)
        ):
            self._sessions.pools.close(pool)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._sessions.close(in_order=not (self._interrupted or self._attempt))


def _address(item: pytest.Item | None) -> Address | None:
    return item.stash[PLAN].address if item else None
