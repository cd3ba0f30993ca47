"""DeepSpeed's `DistributedTest` and `DistributedFixture`.

They are in no package: each project keeps a copy. So they are known by their attributes.
"""

import inspect
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest

from shardcheck.adoption.adapters.adapter import Adapter, Requirements, patch
from shardcheck.adoption.adapters.launcher import HarnessLauncher, Launch
from shardcheck.compat.pytest import all_fixture_definitions

_ITS_ACCELERATORS = ("cpu", "cuda", "xpu", "hpu", "npu", "mlu", "sdaa")


class DeepSpeed(Adapter):
    """The project's conftest calls the class as ever, and the children run its own `_dist_run`."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        super().__init__(launcher)
        kind = self.devices.type
        os.environ["DS_ACCELERATOR"] = kind if kind in _ITS_ACCELERATORS else "cuda"

    @staticmethod
    def recognises(cls: type) -> bool:
        return getattr(cls, "is_dist_test", False) is True and hasattr(cls, "_dist_run")

    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        fixtures: list[Any] = [definition.func for definition in all_fixture_definitions(item)]
        distributed = [cls for cls in fixtures if getattr(cls, "is_dist_fixture", False)]
        for cls in (item.cls, *distributed):
            self._patch(next(base for base in cls.__mro__[::-1] if "_dist_run" in vars(base)))
        for size in _sizes(item):
            processes = max([size, *(cls.world_size for cls in distributed)])
            yield Requirements(size, processes, getattr(item.cls, "exec_timeout", None))

    def _patch(self, base: Any) -> None:
        def launch(case: Any, sizes: int | list[int], *_: object) -> None:
            __tracebackhide__ = True
            is_test = getattr(case, "is_dist_test", False)
            # Older copies call this once for each size, and each has a test of its own here.
            if not is_test or self.launcher.size in _listed(sizes):
                self._launch(case, self.launcher.size if is_test else _listed(sizes)[0])

        patch(
            base,
            _launch_procs=launch,
            _launch_with_file_store=lambda case, request, sizes: launch(case, sizes),
        )
        # The pool has chosen its devices.
        patch(sys.modules[base.__module__], set_accelerator_visible=lambda: None)

    def _launch(self, case: Any, size: int) -> None:
        __tracebackhide__ = True
        folder = tempfile.TemporaryDirectory(prefix="shardcheck-")
        self.launcher.item.addfinalizer(folder.cleanup)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        known = {
            "num_procs": size,
            "master_port": port,
            "init_method": f"file://{folder.name}/store",
        }
        case.non_daemonic_procs = False  # So that a skip is returned, and not sent to a queue.
        child = partial(_child, case, known)
        self.launcher.launch(
            Launch(child, size, self.launcher.environment(), renews=("deepspeed",))
        )


def _sizes(item: pytest.Function) -> list[int]:
    marks = [mark for mark in item.own_markers if mark.name == "world_size"]
    parameters: Any = item.callspec.params if hasattr(item, "callspec") else {}
    return _listed(marks[0].args[0] if marks else parameters.get("world_size", item.cls.world_size))


def _listed(sizes: int | list[int]) -> list[int]:
    return [sizes] if isinstance(sizes, int) else list(dict.fromkeys(sizes))


def _child(case: Any, known: dict[str, Any], item: pytest.Function, rank: int) -> None:
    __tracebackhide__ = True
    wanted = inspect.signature(case._dist_run).parameters
    if reason := case._dist_run(rank, **{k: v for k, v in known.items() if k in wanted}):
        pytest.skip(reason)
