"""pytest-xdist: the workers collect and run, and its own process reports."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from shardcheck.backend.registry import BackendInfo
from shardcheck.plugin.options import Options
from shardcheck.plugin.runtime import Facts, Runtime


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """A worker runs a whole world, so count ranks and not workers."""
    options = Options.read(config)
    if not options.configured or "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    runtime = Runtime(config, options)
    try:
        devices = [
            info.devices for info in runtime.backends() if info.devices and not info.simulated
        ]
    finally:
        runtime.pytest_unconfigure()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *devices]) // min(options.sizes, default=2))


class Workers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        if folder := getattr(runtime.config, "workerinput", {}).get("shardcheck"):
            runtime.shared_folder = Path(folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        self._runtime.shared_folder = node.config._tmp_path_factory.getbasetemp() / "shardcheck"
        node.workerinput["shardcheck"] = str(self._runtime.shared_folder)

    @pytest.hookimpl(specname="pytest_collection_finish")
    def pytest_publish_facts(self) -> None:
        facts, folder = self._runtime.facts, self._runtime.shared_folder
        if facts and folder:
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"facts.{os.getpid()}"
            draft.write_text(json.dumps(asdict(facts)))
            draft.replace(folder / "facts.json")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        runtime = self._runtime
        if runtime.facts or not (runtime.shared_folder and runtime.shared_folder.exists()):
            return
        fields = json.loads((runtime.shared_folder / "facts.json").read_text())
        runtime.facts = Facts(
            **fields | {"found": [BackendInfo(**info) for info in fields["found"]]}
        )
        if runtime.facts.error:
            raise pytest.UsageError(runtime.facts.error)

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._runtime.config, "workeroutput"):
            self._runtime.config.workeroutput["shardcheck"] = self._runtime.complaints

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._runtime.complaints += getattr(node, "workeroutput", {}).get("shardcheck", [])
