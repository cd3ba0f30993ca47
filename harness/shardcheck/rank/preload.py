"""Work that the template does once, so that no rank has to."""

import fcntl
import gc
import hashlib
import importlib.metadata
import marshal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from _pytest.assertion import rewrite
from _pytest.config import default_plugins

from shardcheck import compat, signatures
from shardcheck.backend import registry
from shardcheck.patching import patched
from shardcheck.rank import patches

_MODULES = (
    *("shardcheck.backend.probe", "shardcheck.backend.accelerator", "shardcheck.rank.main"),
    *("shardcheck.oracle.parity", "shardcheck.plugin", "numpy.random"),
    *("_pytest._argcomplete", "encodings.unicode_escape"),
    *(f"_pytest.{plugin}" for plugin in default_plugins),
)
_OPTIONAL_MODULES = ("readline", "xdist.newhooks", "torch.profiler._cupti_monitor")
_HARMLESS_PLUGINS = (
    "xdist",
    "pytest_cov",
    "pytest_timeout",
    "pytest_randomly",
    "pytest_rerunfailures",
    "pytest_mock",
    "pytest_asyncio",
    "anyio",
    "huggingface_hub",
)
"""Other plugins may touch a device or read a rank's variables, so each rank imports them."""
_plugins: dict[tuple[str, ...], list[Any]] = {}


def preload(wanted: list[str]) -> None:
    for module in (*wanted, *_OPTIONAL_MODULES):
        with suppress(Exception):  # Only a saving: a test that needs it will say what is wrong.
            import_module(module)
    for module in _MODULES:
        import_module(module)
    registry.declared()
    compat.patch_as_first_use_would()
    compat.shorten_remembered_stacks()
    compat.prepare_for_groups(signatures.OPS)
    found = _plugins[tuple(sys.path)] = []
    for distribution in importlib.metadata.distributions():
        points = distribution.entry_points.select(group="pytest11")
        if points:
            found.append(_Remembered(distribution, points))
        for point in points:
            if (package := point.module.partition(".")[0]) in _HARMLESS_PLUGINS:
                with suppress(Exception):
                    import_module(point.module)
                    for name in (package, point.module):
                        sys.modules[name].__doc__ = "PYTEST_DONT_REWRITE"
    patches.watcher.watch_new()
    gc.freeze()  # So that a rank's collections neither visit nor copy these pages.


class _Remembered(SimpleNamespace):
    """A distribution whose metadata has been read."""

    def __init__(self, distribution: importlib.metadata.Distribution, points: Any) -> None:
        metadata = distribution.metadata
        super().__init__(entry_points=points, files=distribution.files, metadata=metadata)
        self._distribution = distribution

    def __getattr__(self, name: str) -> Any:
        return getattr(self._distribution, name)


@contextmanager
def quick_plugin_search() -> Iterator[None]:
    """pytest reads every installed package's metadata twice as it starts."""
    search = importlib.metadata.distributions

    def distributions(**query: Any) -> Any:
        asker = sys._getframe(1).f_globals["__name__"]
        if query or not asker.startswith(("_pytest.", "pluggy.")):
            return search(**query)
        [(path, found)] = _plugins.items() or [((), [])]
        return [*found, *search(path=[folder for folder in sys.path if folder not in path])]

    with patched(importlib.metadata, "distributions", distributions):
        yield


def share_rewritten_modules(folder: Path) -> None:
    """Where no bytecode may be written, rewrite each test file once and not on every rank."""
    original = rewrite._rewrite_test

    def rewrite_once(fn: Path, config: Any) -> Any:
        key = hashlib.sha256(bytes(fn) + fn.read_bytes()).hexdigest()
        with (folder / f"{key}.code").open("a+b") as cache:
            fcntl.flock(cache, fcntl.LOCK_EX)
            cache.seek(0)
            with suppress(EOFError, ValueError):
                return marshal.loads(cache.read())
            result = original(fn, config)
            with suppress(ValueError):  # pytest 8 returns a stat result, which marshal refuses.
                cache.truncate(0)
                cache.write(marshal.dumps(result))
            return result

    rewrite._rewrite_test = rewrite_once
