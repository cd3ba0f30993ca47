"""Tells what a library does to itself, on import or first use, from what a test did to it.

Nothing says who wrote an attribute, so this goes by where the new value's code was defined.
"""

import inspect
import sys
from collections.abc import Set
from functools import partial, partialmethod
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from shardcheck.compat import dynamo


class PatchOrigin:
    """Judges the changes that one test left."""

    def __init__(self, test_files: Set[Path], older_modules: Set[str]) -> None:
        self._test_files, self._older_modules = test_files, older_modules

    def came_with_an_import(self, value: object) -> bool:
        """Whether it belongs to a library's module that this test was the first to import."""
        home = self._library_module(value)
        return bool(home) and home not in self._older_modules

    def is_a_librarys_own(self, owner: Any, value: object, is_addition: bool) -> bool:
        if not (home := self._library_module(value)):
            return False
        if is_addition or self.came_with_an_import(value):
            return True
        owners = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if _package(home) != _package(owners):
            return False
        if _package(home) == "torch":  # Its other wrappers, as `no_grad`'s, are made on request.
            return dynamo.is_first_use_patch(value)
        code = _unwrapped(value)
        return isinstance(code, FunctionType) and bool(code.__closure__)

    def _library_module(self, value: object) -> str:
        """Returns the library that defined a value. Tests, Python and plain data have none."""
        code = _unwrapped(value)
        if isinstance(code, FunctionType):  # Not `__module__`, which `wraps` copies.
            name = code.__globals__.get("__name__", "")
        else:
            name = (code if isinstance(code, type) else type(code)).__module__
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        is_tests = path in self._test_files or path.name in ("conftest.py", "")
        return "" if is_tests or _package(name) in sys.stdlib_module_names else str(name)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return _unwrapped(value.__func__)
    if isinstance(value, partial | partialmethod):
        return _unwrapped(value.func)
    return value.fget if isinstance(value, property) else value


def _package(module: str) -> str:
    return module.partition(".")[0]
