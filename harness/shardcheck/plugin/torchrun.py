"""Under torchrun, the first pytest runs the tests, and the others only lend it their ranks."""

import sys

import pytest

from shardcheck.compat.pytest import junit_writers, mute_terminal
from shardcheck.launch.torchrun import Leader, Torchrun, TorchrunError, follow
from shardcheck.plugin.runtime import Runtime


class UnderTorchrun:
    """Makes this pytest the leader or a follower, once it has found a distributed test."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._config = runtime, runtime.config
        self._leader: Leader | None = None
        self._status = 1
        runtime.torchrun = Torchrun.detect()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        runtime = self._runtime
        if not (runtime.collected and runtime.torchrun) or self._config.option.collectonly:
            return None
        try:
            if not runtime.follows:
                self._leader = Leader(runtime.torchrun, runtime.server, runtime.start_timeout)
                runtime.placement = self._leader.placement
                return None
            self._report_nothing()
            status = follow(runtime.torchrun, runtime.server, runtime.start_timeout)
        except TorchrunError as error:
            raise pytest.UsageError(str(error)) from None
        session.testsfailed, session.testscollected = int(status != 0), 1
        return True

    def _report_nothing(self) -> None:
        plugins = self._config.pluginmanager
        caches = filter(None, map(plugins.get_plugin, ("lfplugin", "nfplugin")))
        for plugin in (*caches, *junit_writers(self._config)):
            plugins.unregister(plugin)
        mute_terminal(self._config)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._status = int(session.exitstatus)

    def pytest_unconfigure(self) -> None:
        if self._leader:  # This late, because torchrun ends this process once a follower fails.
            sys.stdout.flush()
            self._leader.dismiss(self._status)
