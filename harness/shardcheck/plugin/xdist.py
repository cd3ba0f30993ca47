"""pytest-xdist: the workers collect and run, and its own process reports."""

import json
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from shardcheck.compat.pytest import temporary_folders
from shardcheck.launch.limits import usable_cores
from shardcheck.plugin.options import Options, is_configured
from shardcheck.plugin.runtime import Collected, Runtime
from shardcheck.protocol.messages import BackendInfo


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """A worker runs a whole world, so count ranks and not workers."""
    options = Options.read(config)
    if not is_configured(config) or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    runtime = Runtime(config, options)
    with closing(runtime.server):
        found = runtime.probe(options.backends).found().values()
    devices = [info.devices for info in found if info.devices and not info.simulated]
    return max(1, min([usable_cores(), *devices]) // min(options.sizes, default=2))


class Workers:
    """Carries what a worker collected, and its errors, to the process that reports."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        if folder := getattr(runtime.config, "workerinput", {}).get("shardcheck"):
            runtime.shared_folder = Path(folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if folders := temporary_folders(node.config):
            self._runtime.shared_folder = folders.getbasetemp() / "shardcheck"
            node.workerinput["shardcheck"] = str(self._runtime.shared_folder)

    @pytest.hookimpl(specname="pytest_collection_finish")
    def pytest_publish_collected(self) -> None:
        collected, folder = self._runtime.collected, self._runtime.shared_folder
        if collected and folder:
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"collected.{os.getpid()}"
            draft.write_text(json.dumps(asdict(collected)))
            draft.replace(folder / "collected.json")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        runtime = self._runtime
        if runtime.collected or not (runtime.shared_folder and runtime.shared_folder.exists()):
            return
        fields = json.loads((runtime.shared_folder / "collected.json").read_text())
        found = {
            name: BackendInfo(**info | {"shared": info["shared"] and BackendInfo(**info["shared"])})
            for name, info in fields["found"].items()
        }
        runtime.collected = Collected(**fields | {"found": found})
        if runtime.collected.error:
            raise pytest.UsageError(runtime.collected.error)

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._runtime.config, "workeroutput"):
            self._runtime.config.workeroutput["shardcheck"] = self._runtime.errors

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._runtime.errors += getattr(node, "workeroutput", {}).get("shardcheck", [])
