"""Shortcuts for the import of torch, which every run waits for."""

import dataclasses
import inspect
import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import MAGIC_NUMBER, cache_from_source
from inspect import getmodule
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from shardcheck.patching import patched

_CACHE = Path(cache_from_source(__file__)).with_name(f"dataclasses-{MAGIC_NUMBER.hex()}.code")


@contextmanager
def quick_imports() -> Iterator[None]:
    """For the template."""
    with patched(inspect, "getmodule", _module_of), dataclasses_compiled_once(saves=True):
        yield


def _module_of(thing: object, filename: str | None = None) -> ModuleType | None:
    """torch asks for each operator's module as it loads, and `inspect` searches all that exist."""
    if isinstance(thing, FrameType):
        return sys.modules.get(thing.f_globals.get("__name__", ""))
    return getmodule(thing, filename)


@contextmanager
def dataclasses_compiled_once(saves: bool, cache: Path = _CACHE) -> Iterator[None]:
    """Keep the bytecode of generated methods as Python keeps a module's. torch has thousands.

    Each is filed under its whole source, so none can be stale.
    """
    known: dict[str, bytes] = {}
    with suppress(OSError, EOFError, ValueError, TypeError):
        known.update(marshal.loads(cache.read_bytes()))
    used: dict[str, bytes] = {}

    def execute(source: str, *namespaces: Any) -> None:
        if source not in used:
            used[source] = known.get(source) or marshal.dumps(compile(source, "<string>", "exec"))
        exec(marshal.loads(used[source]), *namespaces)

    with patched(dataclasses, "exec", execute):
        yield
    if saves and used.keys() - known.keys() and not sys.dont_write_bytecode:
        _replace(cache, marshal.dumps(used))


def _replace(path: Path, content: bytes) -> None:
    """At one stroke, since xdist's workers each have a template."""
    draft = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):  # The installation may be read-only.
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
