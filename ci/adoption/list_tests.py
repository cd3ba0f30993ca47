"""A pytest plugin that writes the collected ids to a file. A project may change what is printed."""

import inspect
import re
from pathlib import Path

import pytest

_NEEDS_A_GPU = re.compile(r"@(skip_if_lt_x_gpu|skip_unless_torch_gpu|skip_if_no_gpu|requires_nccl)")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--list-to", type=Path)
    parser.addoption("--keep", type=Path, help="a file with the ids of the tests to run")
    parser.addoption("--list-host-only", action="store_true", help="those that ask for no GPU")
    parser.addoption("--list-spawning-only", action="store_true", help="those that start processes")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.keep:
        wanted = set(config.option.keep.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_collection_finish(session: pytest.Session) -> None:
    option, items = session.config.option, session.items
    if not option.list_to:
        return
    if option.list_host_only:
        items = list(filter(_asks_for_no_gpu, items))
    if option.list_spawning_only:
        items = [item for item in items if hasattr(item.cls, "_spawn_processes")]
    option.list_to.write_text("\n".join(item.nodeid for item in items))


def _asks_for_no_gpu(item: pytest.Function) -> bool:
    method = getattr(item.cls, item.originalname)
    if any(getattr(owner, "__unittest_skip__", False) for owner in (item.cls, method)):
        return False
    return not _NEEDS_A_GPU.search(inspect.getsource(method))
