"""`MultiProcessTestCase`, whose `setUp` starts new processes for each test."""

import sys
import unittest
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import Pipe, Process
from pathlib import Path
from typing import Any

import pytest
import torch

from shardcheck.adoption.adapters.adapter import Requirements, patch
from shardcheck.adoption.adapters.launcher import HarnessLauncher, Launch
from shardcheck.adoption.adapters.pytorch import cases
from shardcheck.adoption.adapters.pytorch.exits import reading_exit_code
from shardcheck.compat.imports import register_post_import_hook


class MultiProcess(cases.PyTorchAdapter):
    """The children run the class's own `_run`, as they would in a new process."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        super().__init__(launcher)
        register_post_import_hook(self._patch, cases.DISTRIBUTED)

    @staticmethod
    def recognises(cls: type) -> bool:
        return cases.derives_from(cls, cases.DISTRIBUTED, "MultiProcessTestCase")

    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        size = self.world_size(item)
        timeout = sys.modules[cases.DISTRIBUTED].get_timeout(item.name)
        yield Requirements(size, 1 if cases.runs_in_its_parent(item.instance) else size, timeout)

    def _patch(self, module: Any) -> None:
        def spawn(case: Any, process: object = Process) -> None:
            if not isinstance(process, type):  # Rank 0 cannot be both ends of a conversation.
                raise self.devices.no_counterpart("giving the children arguments of its own")
            case.environment_at_spawn = self.launcher.environment()

        def join(case: Any, method: Callable[..., Any]) -> None:
            __tracebackhide__ = True
            self._join(case, method)

        base = module.MultiProcessTestCase
        patch(base, _spawn_processes=spawn, _start_processes=spawn)
        patch(base, _join_processes=join, run_test=_run_test)

    def _join(self, case: Any, method: Callable[..., Any]) -> None:
        __tracebackhide__ = True
        if not hasattr(case, "environment_at_spawn"):
            raise unittest.SkipTest("its setUp started no processes, so it cannot run")
        self._tear_down_later(case)
        code = getattr(case, "special_return_code_checks", {}).get(method, 0)
        codes = None if method in getattr(case, "skip_return_code_checks", ()) else [code, 0]
        child = partial(_child, case.file_name, getattr(case, "fake_pg", False), codes)
        launch = Launch(child, int(case.world_size), case.environment_at_spawn)
        launch.exit_codes, launch.renews = codes, (cases.PACKAGE,)  # Tests patch its models.
        self.launcher.launch(launch)

    def _tear_down_later(self, case: Any) -> None:
        """Defers the test case's teardown to the teardown phase, when all ranks have ended."""
        item = self.launcher.item
        item.addfinalizer(partial(Path(case.file_name).unlink, missing_ok=True))
        item.addfinalizer(partial(_clean_up, case, case.doCleanups))
        item.addfinalizer(case.tearDown)
        case.tearDown = case.doCleanups = lambda: None


def _clean_up(case: Any, do_cleanups: Callable[[], bool]) -> None:
    if not do_cleanups():
        _fail(f"a cleanup of {case} failed")


def _child(file_name: str, fake: bool, codes: list[int] | None, item: Any, rank: int) -> None:
    __tracebackhide__ = True
    torch.manual_seed(sys.modules[f"{cases.PACKAGE}.common_utils"].SEED)
    ours, theirs = Pipe()
    # A special code is due from rank 0, and allowed from the others.
    with ours, theirs, reading_exit_code(codes and codes[: 2 if rank else 1]):
        item.cls._run(rank, item.originalname, file_name, theirs, fake_pg=fake)
        if codes and codes[0] and not rank:
            _fail(f"it returned, and was to end with exit code {codes[0]}")


def _fail(message: str) -> None:
    pytest.fail(message, pytrace=False)


def _run_test(case: Any, test_name: str, parent_pipe: object) -> None:
    """Theirs turns an exception into an exit code, and so loses its line."""
    __tracebackhide__ = True
    getattr(case, test_name)()
