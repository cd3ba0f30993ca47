"""`MultiProcContinuousTest`, whose processes and group serve all of a class's tests."""

import inspect
import tempfile
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from types import MethodType
from typing import Any

import pytest

from shardcheck.adoption.adapters.adapter import Requirements, patch
from shardcheck.adoption.adapters.launcher import HarnessLauncher, Launch
from shardcheck.adoption.adapters.pytorch import cases
from shardcheck.adoption.adapters.pytorch.exits import reading_exit_code
from shardcheck.compat.imports import register_post_import_hook

_NAMES = ("MultiProcContinuousTest", "MultiProcContinousTest")  # As torch 2.8 spells it.
_UNSET = -2
_joined: dict[type, str] = {}
"""The file through which each class's children have met."""


class MultiProcContinuous(cases.PyTorchAdapter):
    """The first test of a class on these ranks starts its group."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        super().__init__(launcher)
        register_post_import_hook(self._patch, cases.DISTRIBUTED)

    @staticmethod
    def recognises(cls: type) -> bool:
        return cases.derives_from(cls, cases.DISTRIBUTED, *_NAMES)

    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        is_unset = inspect.getattr_static(item.cls, "world_size") == _UNSET
        size = self.devices.count if is_unset else self.world_size(item)
        yield Requirements(
            size, 1 if cases.runs_in_its_parent(item.instance) else size, cases.TIMEOUT
        )

    def _patch(self, module: Any) -> None:
        def spawn(cls: Any, world_size: int) -> None:
            cls.processes, cls.task_queues, cls.completion_queues = [], [], []
            cls.rdvz_file = str(Path(tempfile.gettempdir(), f"shardcheck-{uuid.uuid4().hex}"))
            cls.environment_at_spawn = self.launcher.environment()
            self.launcher.at_class_end(partial(setattr, cls, "_processes_spawned", False))

        def run_or_launch(case: Any, method: Callable[[], None]) -> MethodType:
            @wraps(method)
            def wrapper(case: Any) -> None:
                __tracebackhide__ = True
                self._launch(case) if case.rank == case.MAIN_PROCESS_RANK else method()

            return MethodType(wrapper, case)

        base = next(getattr(module, name) for name in _NAMES if hasattr(module, name))
        patch(base, _spawn_processes=classmethod(spawn), _worker_run_main_wait=run_or_launch)
        patch(
            base, timeout=timedelta(days=1)
        )  # A wait with a time-out is not taken for a deadlock.

    def _launch(self, case: Any) -> None:
        __tracebackhide__ = True
        size = self.launcher.size
        child = partial(_child, case.rdvz_file, size)
        self.launcher.launch(Launch(child, size, case.environment_at_spawn, lasts=True))


def _child(file_name: str, size: int, item: Any, rank: int) -> None:
    __tracebackhide__ = True
    cls = item.cls
    with reading_exit_code([0]):
        if _joined.get(cls) != file_name:
            cls.rank, cls.world_size = rank, size
            cls._init_pg(rank, size, file_name)
            _joined[cls] = file_name
        cls._run_test_given_id(item.originalname)
