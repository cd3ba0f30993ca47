"""The processes behind one pytest run. Each starts when it is first needed."""

import atexit
import gc
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from shardcheck.backend.registry import BackendInfo
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.options import Options

if TYPE_CHECKING:
    from shardcheck.launch.host import Host
    from shardcheck.launch.pools import Placement
    from shardcheck.launch.survey import Survey
    from shardcheck.launch.torchrun import Launch, Leader


@dataclass
class Facts:
    """What collection found. Under xdist it travels from a worker to the reporting process."""

    found: list[BackendInfo] = field(default_factory=list)
    chosen: list[str] = field(default_factory=list)
    planned: list[list[Any]] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """Expectations that name no test."""
    error: str = ""


class Runtime:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config, self.options = config, options
        self.facts: Facts | None = None
        self.shared_folder: Path | None = None
        """Where xdist's workers meet."""
        self.complaints: list[str] = []
        """Failures that belong to no test."""
        self._host: Host | None = None
        self._survey: Survey | None = None
        self._leader: Leader | None = None
        self._status = 1
        self._while_collecting = ExitStack()

    def begin(self) -> "Survey":
        """Start the template and the probes, without waiting for either."""
        if self._survey is None:
            if sys.platform == "win32":
                raise pytest.UsageError("shardcheck needs POSIX processes. On Windows, use WSL.")
            from shardcheck.launch.host import LocalHost
            from shardcheck.launch.survey import Survey

            self._host = LocalHost(self.options.preload)
            self._survey = Survey(self._host, self.options.backends, Terminal(self.config).say)
            self._hasten_collection()
            self._guard_import_of_torch(self._survey)
        return self._survey

    def _hasten_collection(self) -> None:
        """Test files import torch here too."""
        from shardcheck.launch.imports import quick_imports

        self._while_collecting.enter_context(quick_imports(saves=False))
        # With torch imported, each search for garbage takes a tenth of a second, and pytest makes
        # several as it ends. What collection imports is here to stay.
        atexit.register(gc.freeze)
        if gc.isenabled():
            gc.disable()
            self._while_collecting.callback(gc.enable)
            self._while_collecting.callback(gc.freeze)

    def _guard_import_of_torch(self, survey: "Survey") -> None:
        """A broken vendor package would take pytest down at the first `import torch`."""
        if "torch" not in sys.modules and entry_points(group="torch.backends"):
            survey.found()
            if survey.autoload_is_broken:
                os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

    def backends(self) -> list[BackendInfo]:
        """The backends to run on. If there is a problem, none, and `facts.error` says why."""
        if self.facts is None:
            survey = self.begin()
            from shardcheck.launch.survey import BackendError

            import_module("shardcheck.plugin.dispatch")  # Now, while the template is still loading.
            self.facts = Facts(list(survey.found().values()))
            try:
                self.facts.chosen = [info.name for info in survey.chosen()]
            except BackendError as error:
                self.facts.error = str(error)
        return [info for info in self.facts.found if info.name in self.facts.chosen]

    @cached_property
    def launch(self) -> "Launch | None":
        """What torchrun said, if it started this pytest."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        from shardcheck.launch.torchrun import Launch

        return Launch.detect()

    @property
    def follows(self) -> bool:
        """Whether another of torchrun's workers runs and reports the tests."""
        return bool(self.facts and self.launch and self.launch.rank)

    @property
    def patience(self) -> float:
        """How long starting and importing may take."""
        return max(self.options.timeout, 20) * self.options.timeout_scale

    def place(self, size: int) -> "Placement":
        from shardcheck.launch.pools import Placement

        assert self._host
        return self._leader.placement if self._leader else Placement.on(self._host, size)

    def pytest_collection_finish(self) -> None:
        self._while_collecting.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if not (self.facts and self.launch and self._host) or self.config.option.collectonly:
            return None
        from shardcheck.launch.torchrun import LaunchError, Leader, follow

        try:
            if not self.follows:
                self._leader = Leader(self.launch, self._host, self.patience)
                return None
            self._stay_silent()
            self._status = follow(self.launch, self._host, self.patience)
        except LaunchError as error:
            raise pytest.UsageError(str(error)) from None
        session.testsfailed, session.testscollected = int(self._status != 0), 1
        return True

    def _stay_silent(self) -> None:
        from _pytest.junitxml import LogXML

        plugins = self.config.pluginmanager
        for name, plugin in plugins.list_name_plugin():
            if name in ("lfplugin", "nfplugin") or isinstance(plugin, LogXML):
                plugins.unregister(plugin)
        if reporter := plugins.get_plugin("terminalreporter"):
            reporter._tw._file = open(os.devnull, "w")  # noqa: SIM115

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._status = int(session.exitstatus)

    def pytest_unconfigure(self) -> None:
        self._while_collecting.close()
        if self._leader:  # Last, because torchrun ends this process once a follower fails.
            sys.stdout.flush()
            self._leader.dismiss(self._status)
        if self._host:
            self._host.close()
