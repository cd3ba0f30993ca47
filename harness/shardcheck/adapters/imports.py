"""How test files are imported, and how an adapter gets to a harness's module before they do."""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


class _Finder:
    """Calls back once a module has been executed."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.callbacks else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for callback in self.callbacks[name]:
                    callback(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.callbacks[name].append(callback)


def prepare_as_script(path: Path) -> None:
    """PyTorch runs each file as a script, so files import their siblings and may share a name."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    namesake = sys.modules.get(path.stem)
    if path.stem.startswith("test") and getattr(namesake, "__file__", str(path)) != str(path):
        del sys.modules[path.stem]
