"""The fork server imports this, so that no rank has to import what every rank needs."""

from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points

import numpy.random  # noqa: F401

import shardcheck.backend.accelerator
import shardcheck.backend.probe
import shardcheck.parity.check_resume
import shardcheck.rank.main  # noqa: F401
from shardcheck.backend.registry import declared
from shardcheck.compat.pytest import BUILTIN_MODULES
from shardcheck.rank.patch_watcher import watcher

_HARMLESS_PLUGINS = (
    *("shardcheck", "xdist", "pytest_cov", "pytest_timeout", "pytest_randomly"),
    *("pytest_rerunfailures", "pytest_mock", "pytest_asyncio", "anyio", "huggingface_hub"),
)
"""Other plugins may touch a device or read a rank's variables, so each rank imports them."""

_plugins = [point.module for point in entry_points(group="pytest11")]
_plugins = [module for module in _plugins if module.partition(".")[0] in _HARMLESS_PLUGINS]
for _module in (*BUILTIN_MODULES, *_plugins, "xdist.newhooks", "readline"):
    with suppress(Exception):  # Only a saving: a rank that needs it will say what is wrong.
        import_module(_module)
declared()
watcher.watch_new()
