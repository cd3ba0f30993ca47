"""The pytest plugin. In a project that does not use it, it imports no torch and starts nothing.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""

import os
from pathlib import Path

import pytest

from shardcheck.compat.pytest import fixture_names
from shardcheck.plugin import items
from shardcheck.plugin.options import Options, add_options, is_set_in_ini
from shardcheck.plugin.outcomes import Outcomes
from shardcheck.plugin.parametrize import Parametrize
from shardcheck.plugin.runtime import Runtime
from shardcheck.plugin.selection import Selection
from shardcheck.plugin.snapshots import Snapshots
from shardcheck.plugin.unittests import UnittestCollector
from shardcheck.plugin.xdist import Workers, pytest_xdist_auto_num_workers
from shardcheck.protocol.role import in_child, on_adopting_rank, on_rank
from shardcheck.rank import fixtures

__all__ = [
    "pytest_addoption",
    "pytest_configure",
    "pytest_load_initial_conftests",
    "pytest_xdist_auto_num_workers",
]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add_options(parser)
    # Later plugins and conftest files override our fixture. An earlier one's must survive too.
    if not any("world" in fixture_names(plugin) for plugin in pluginmanager.get_plugins()):
        pluginmanager.register(fixtures)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = early_config.known_args_namespace
    if in_child() and given.shardcheck_adopt:
        from shardcheck.plugin.relaunch import Relaunch

        early_config.pluginmanager.register(Relaunch())
    if (
        on_rank()
        or in_child()
        or not (given.shardcheck_adopt or is_set_in_ini(early_config, "adopt"))
    ):
        return
    from shardcheck.plugin import conftests

    root, here = early_config.rootpath, early_config.invocation_params.dir
    paths = [here / argument.partition("::")[0] for argument in given.file_or_dir]
    for path in paths or [here, *(root / name for name in early_config.getini("testpaths"))]:
        for each in (path, *path.glob("test*")):  # As pytest looks for them.
            conftests.prepare_for(Path(os.path.abspath(each)), root)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", items.MARKER)
    config.addinivalue_line(
        "markers", "covers(*upstream_ids): the PyTorch tests that this one ports"
    )
    plugins = config.pluginmanager
    if on_rank():
        plugins.register(items.OwnTests() if on_adopting_rank() else Parametrize(None))
        return
    runtime = Runtime(config, Options.read(config))
    parametrize = Parametrize(runtime)
    for plugin in (
        parametrize,
        UnittestCollector(parametrize),
        Selection(runtime),
        Workers(runtime),
    ):
        plugins.register(plugin)
    if runtime.options.adopt:
        from shardcheck.plugin.adoption import Adoption

        plugins.register(Adoption(runtime))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from shardcheck.plugin.torchrun import UnderTorchrun

        plugins.register(UnderTorchrun(runtime))
    if not hasattr(config, "workerinput"):
        plugins.register(Outcomes(runtime))
        plugins.register(Snapshots(runtime.errors))
