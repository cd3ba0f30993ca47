"""The fork server and the backends of one pytest run. Each starts when it is first needed."""

import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from shardcheck.plugin.console import Terminal
from shardcheck.plugin.options import Options
from shardcheck.protocol.capabilities import backend_for, ranks_per_device
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.role import AUTOLOAD

if TYPE_CHECKING:
    from shardcheck.launch.fork_server import LocalForkServer
    from shardcheck.launch.pools import Placement
    from shardcheck.launch.probes import Probes
    from shardcheck.launch.torchrun import Torchrun
    from shardcheck.plugin.items import PoolKind

_DEVICES_OF_PYTORCHS_CI = 4


@dataclass
class Collected:
    """What collection found. Under xdist it travels from a worker to the reporting process."""

    found: dict[str, BackendInfo] = field(default_factory=dict)
    chosen: list[str] = field(default_factory=list)
    planned: dict[str, list[Any]] = field(default_factory=dict)
    """The portable id, backend and size of each selected test, by pytest's id."""
    adopted: list[str] = field(default_factory=list)
    """The files that hold adopted tests."""
    skipped_files: list[str] = field(default_factory=list)
    """Under --world-adopt, a line for each file that skipped itself."""
    stale: list[str] = field(default_factory=list)
    """What is wrong with each expectation that applies to no test."""
    error: str = ""
    """What stops the run."""

    @property
    def backends(self) -> list[BackendInfo]:
        return [self.found[name] for name in self.chosen]


class Runtime:
    """What the plugin's parts share. It is no plugin, since pytest would read its properties."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config, self.options = config, options
        self.collected: Collected | None = None
        """What was collected. This stays None until the run turns out to need a backend."""
        self.shared_folder: Path | None = None
        """The folder that xdist's workers share."""
        self.errors: list[str] = []
        """Failures that belong to no test."""
        self.torchrun: Torchrun | None = None
        """What torchrun said, if it started this pytest."""
        self.placement: Placement | None = None
        """Under torchrun, where the ranks run."""

    def start_early(self) -> None:
        """Starts the fork server before collection, so that both processes import torch at once."""
        probes = self._probes
        # A broken vendor package would take pytest down at the first `import torch`.
        if "torch" not in sys.modules and entry_points(group="torch.backends"):
            probes.found()
            if probes.autoload_is_broken:
                os.environ[AUTOLOAD] = "0"

    @cached_property
    def server(self) -> "LocalForkServer":
        if sys.platform == "win32":
            raise pytest.UsageError("shardcheck needs POSIX processes. On Windows, use WSL.")
        from shardcheck.launch.fork_server import LocalForkServer

        adapters = ["shardcheck.adoption.preload"] if self.options.adopt else []
        server = LocalForkServer([*self.options.preload, "shardcheck.rank.preload", *adapters])
        self.config.add_cleanup(server.close)
        return server

    def probe(self, names: list[str]) -> "Probes":
        """Start probing, and do not wait for it."""
        server = self.server
        from shardcheck.launch.probes import Probes

        return Probes(server, names, Terminal(self.config).say)

    @cached_property
    def _probes(self) -> "Probes":
        return self.probe(self.options.backends)

    @cached_property
    def default_backends(self) -> list[str]:
        """Returns the backends that the options ask for.

        If there is a problem, `collected.error` says it.
        """
        return self._choose(self.options.backends, self._probes)

    def add_backend(self, name: str) -> None:
        """Adds a backend for the tests whose ids name it."""
        assert self.collected
        if not self.collected.error and name not in self.collected.chosen:
            self._choose([name], self.probe([name]))

    def _choose(self, names: list[str], probes: "Probes") -> list[str]:
        from shardcheck.launch.probes import BackendError, choose

        collected = self.collected = self.collected or Collected()
        collected.found |= probes.found()
        try:
            chosen = [info.name for info in choose(names, probes.found())]
        except BackendError as error:
            collected.error = str(error)
            return []
        collected.chosen += [name for name in chosen if name not in collected.chosen]
        return chosen

    def backend_for(self, name: str, ranks: int) -> str:
        """Returns the backend for a size.

        If `auto` chose one with too few devices, they are shared.
        """
        collected = self.collected
        assert collected
        local = self.torchrun.local_size if self.torchrun else ranks
        info = backend_for(collected.found[name], local)
        if info.name not in collected.chosen:
            collected.found[info.name] = info
            collected.chosen.append(info.name)
        return info.name

    def slowness(self, kind: "PoolKind") -> int:
        """Returns the factor by which a pool's time-outs grow.

        A plain test starts its own ranks.
        """
        assert self.collected
        info = self.collected.found[kind.world.backend]
        return ranks_per_device(
            info, self.device_count(info) if kind.adopts == "plain" else kind.world.size
        )

    def device_count(self, info: BackendInfo) -> int:
        """How many devices adopted tests are told of. Many take that for their world's size."""
        if self.torchrun:
            return self.torchrun.size
        asked = max(self.options.sizes, default=None)
        if info.devices is None or info.simulated or info.shares_devices:
            return asked or _DEVICES_OF_PYTORCHS_CI
        return min(asked or info.devices, info.devices)

    @property
    def follows(self) -> bool:
        """Whether another of torchrun's workers runs and reports the tests."""
        return bool(self.collected and self.torchrun and self.torchrun.rank)

    @property
    def start_timeout(self) -> float:
        """How long starting and importing may take."""
        return max(self.options.timeout, 20) * self.options.timeout_scale
