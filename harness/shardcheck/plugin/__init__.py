"""The pytest plugin. Until a distributed test is found, it imports no torch and starts nothing.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""

import os

import pytest

from shardcheck.plugin import fixtures
from shardcheck.plugin.collection import Parametrize, Selection
from shardcheck.plugin.options import Options, add_options
from shardcheck.plugin.outcomes import Outcomes
from shardcheck.plugin.runtime import Runtime
from shardcheck.plugin.workers import Workers, pytest_xdist_auto_num_workers
from shardcheck.spec import on_rank

__all__ = ["pytest_addoption", "pytest_configure", "pytest_xdist_auto_num_workers"]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    # Later plugins and conftest files override our fixture. An earlier one's must survive too.
    if not any(callable(getattr(plugin, "world", None)) for plugin in pluginmanager.get_plugins()):
        pluginmanager.register(fixtures)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "world(size, min_size, multiple_of, needs, timeout, fresh, init_group): "
        "run the test on several ranks",
    )
    config.addinivalue_line(
        "markers", "covers(*upstream_ids): the PyTorch tests that this one ports"
    )
    plugins = config.pluginmanager
    if on_rank():
        plugins.register(Parametrize(None))
        return
    runtime = Runtime(config, Options.read(config))
    for plugin in (runtime, Parametrize(runtime), Selection(runtime), Workers(runtime)):
        plugins.register(plugin)
    if not hasattr(config, "workerinput"):
        plugins.register(Outcomes(runtime))
        if os.environ.get("EXPECTTEST_ACCEPT"):
            from shardcheck.plugin.snapshots import Snapshots

            plugins.register(Snapshots())
