"""Finds or starts the pool for a test, and keeps track of the pytest sessions on its ranks."""

import sys
from dataclasses import dataclass, field
from typing import NoReturn

import pytest

from shardcheck.compat.pytest import coverage_settings, temporary_folders
from shardcheck.launch.child_watch import ChildWatch
from shardcheck.launch.limits import why_too_large
from shardcheck.launch.pool import Console, Pool
from shardcheck.launch.pools import CannotStart, Placement, Pools
from shardcheck.plugin.items import PLAN, PoolKind
from shardcheck.plugin.runtime import Runtime
from shardcheck.protocol.marker import WorldId
from shardcheck.protocol.messages import AdoptionSpec, Adopts, Collect, Release, SessionSpec
from shardcheck.verdict.judge import Verdict, judge

_TEMPORARY_FOLDERS = {"tmp_path", "tmp_path_factory", "tmpdir", "tmpdir_factory", "world_tmp_path"}


@dataclass
class PoolSession:
    """The state that the sessions on one pool's ranks have in common."""

    pool: Pool
    adopts: Adopts | None
    collected: set[str] = field(default_factory=set)
    kept_for: pytest.Item | None = None
    """The test for which the ranks are keeping wide fixtures alive."""


class Sessions:
    """A cause that keeps many tests from starting is given once. The others point to it."""

    def __init__(self, runtime: Runtime, console: Console) -> None:
        self._runtime, self._config = runtime, runtime.config
        streams = self._config.getoption("capture", "no") == "no"
        self.pools = Pools(self._place, console, streams, runtime.shared_folder)
        self._sessions: dict[WorldId, PoolSession] = {}
        self._first_to_fail: dict[tuple[PoolKind, object], str] = {}
        self._keeps_folders = False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._keeps_folders = any(
            _TEMPORARY_FOLDERS.intersection(getattr(item, "fixturenames", ()))
            for item in session.items
            if PLAN in item.stash
        )

    def warm(self, kind: PoolKind) -> PoolSession | None:
        session = self._sessions[kind.world] if self.pools.warm(kind.world) else None
        return session if session and session.adopts == kind.adopts else None

    def ready_for(self, item: pytest.Item, following: pytest.Item | None, new: bool) -> PoolSession:
        """Ranks that have imported both tests' files. Raises `CannotStart`."""
        plan = item.stash[PLAN]
        for scope in (plan.spec.init_group, plan.address.path, _function_of(item)):
            if first := self._first_to_fail.get((plan.pool, scope)):
                raise CannotStart(Verdict("unstarted", f"not run, for the same cause as {first}"))
        session = (None if new else self.warm(plan.pool)) or self._start(item)
        if session.kept_for not in (None, item):  # A plugin runs tests in an order of its own.
            self.release(session)
        paths = {test.stash[PLAN].address.path for test in (item, following) if test}
        if paths := paths - session.collected:  # Now, so that no test's time-out counts imports.
            session.collected |= paths
            verdict = judge(session.pool.run(Collect(sorted(paths)), self._runtime.start_timeout))
            if verdict.outcome != "passed":
                self.pools.kill(session.pool)
                self._give_up(item, plan.address.path, "the ranks could not import it", verdict)
        return session

    def not_collected(self, item: pytest.Item, session: PoolSession, verdict: Verdict) -> NoReturn:
        self.pools.kill(session.pool)
        self._give_up(item, _function_of(item), "", verdict)

    def release(self, session: PoolSession) -> None:
        """Tear down the wide fixtures that the ranks were keeping."""
        session.kept_for = None
        verdict = judge(session.pool.run(Release(None), self._runtime.start_timeout))
        if verdict.outcome != "passed":
            self._runtime.errors.append(f"a wide fixture's teardown failed: {verdict.text}")

    def close(self, in_order: bool) -> None:
        for session in [s for world, s in self._sessions.items() if self.pools.warm(world)]:
            if not in_order:
                self.pools.kill(session.pool)
            elif session.kept_for:
                self.release(session)
        self.pools.close(*self.pools.all())
        self._runtime.errors += self.pools.idle_crashes if in_order else []

    def _start(self, item: pytest.Item) -> PoolSession:
        runtime, kind, spec = self._runtime, item.stash[PLAN].pool, item.stash[PLAN].spec
        if not runtime.torchrun and (problem := why_too_large(kind.world.size)):
            raise CannotStart(Verdict("unstarted", problem))
        folders = temporary_folders(self._config) if self._keeps_folders else None
        basetemp = folders and str(folders.mktemp("world"))
        try:
            pool = start_pool(runtime, self.pools, kind, basetemp, spec.init_group)
        except CannotStart as error:
            what = f"the group of {kind.world} could not start"
            self._give_up(item, spec.init_group, what, error.verdict)
        self._sessions[kind.world] = PoolSession(pool, kind.adopts)
        return self._sessions[kind.world]

    def _give_up(self, item: pytest.Item, scope: object, what: str, verdict: Verdict) -> NoReturn:
        self._first_to_fail[item.stash[PLAN].pool, scope] = item.nodeid
        message = ": ".join(filter(None, [what, verdict.message]))
        raise CannotStart(Verdict("unstarted", message, verdict.where, verdict.evidence))

    def _place(self, size: int) -> Placement:
        return self._runtime.placement or Placement.on(self._runtime.server, size)


def start_pool(
    runtime: Runtime,
    pools: Pools,
    kind: PoolKind,
    basetemp: str | None = None,
    init_group: bool = True,
) -> Pool:
    assert runtime.collected
    info, size = runtime.collected.found[kind.world.backend], kind.world.size
    session = _describe(runtime.config, basetemp)
    timeout = runtime.start_timeout * runtime.slowness(kind) + size
    if not kind.adopts:
        return pools.start(
            "shardcheck.rank.main", info, size, timeout, session, init_group=init_group
        )
    count, options = runtime.device_count(info), runtime.options
    if kind.adopts == "torchrun":  # Many take the number of devices for their world's size.
        count = size
    adoption = AdoptionSpec(kind.adopts, count, options.card)
    cards = count if kind.adopts == "plain" else 0
    pool = pools.start(
        "shardcheck.adoption.main", info, size, timeout, session, adoption, cards=cards
    )
    pool.watch = ChildWatch(runtime.server.scratch / pool.job.name)
    return pool


def _describe(config: pytest.Config, basetemp: str | None) -> SessionSpec:
    worker = getattr(config, "workerinput", {})
    # pytest finds its root by which arguments exist as files, and this run creates some.
    root = [f"--rootdir={config.rootpath}"]
    if config.inipath:
        root += ["-c", str(config.inipath)]
    return SessionSpec(
        arguments=[*root, *config.invocation_params.args],
        argv=sys.argv,
        folder=str(config.invocation_params.dir),
        basetemp=basetemp,
        xdist_worker={k: worker[k] for k in ("workerid", "workercount", "testrunuid") if worker},
        coverage=coverage_settings(config),
    )


def _function_of(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]
