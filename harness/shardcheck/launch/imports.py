"""Shortcuts for the import of torch, which every run waits for."""

import dataclasses
import inspect
import io
import marshal
import os
import sys
import tokenize
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import MAGIC_NUMBER
from inspect import getframeinfo, getmodule
from pathlib import Path
from tokenize import tokenize as _tokenize
from types import FrameType, ModuleType
from typing import Any

from shardcheck.patching import patched

_MOST_METHODS = 10_000  # Those of several torch releases.


@contextmanager
def quick_imports(saves: bool) -> Iterator[None]:
    """Each gives torch the answer that it would have had, and leaves other callers alone."""
    with (
        _shortcut(inspect, "getmodule", _module_of),
        _shortcut(inspect, "getframeinfo", _frame_info),
        _shortcut(tokenize, "tokenize", _tokens),
        dataclasses_compiled_once(saves),
    ):
        yield


@contextmanager
def _shortcut(module: ModuleType, name: str, function: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        if getattr(module, name) is function:  # A user's import may have patched it meanwhile.
            setattr(module, name, original)


def _caller_is(module: str) -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__") == module)


def _module_of(thing: object, _filename: str | None = None) -> ModuleType | None:
    """torch asks for each operator's module as it loads, and `inspect` searches all that exist."""
    if isinstance(thing, FrameType) and _caller_is("torch.library"):
        return sys.modules.get(thing.f_globals.get("__name__", ""))
    return getmodule(thing, _filename)


def _frame_info(frame: FrameType, context: int = 1) -> inspect.Traceback:
    """torch wants each operator's file and line, and `inspect` would read the file as well."""
    return getframeinfo(frame, 0 if _caller_is("torch._library.utils") else context)


def _tokens(readline: Callable[[], bytes]) -> Iterator[tokenize.TokenInfo]:
    """torch looks through each config module for one kind of comment. The longest has none."""
    if not _caller_is("torch.utils._config_module"):
        return _tokenize(readline)
    source = b"".join(iter(readline, b""))
    return _tokenize(io.BytesIO(source).readline) if b"compile_ignored" in source else iter(())


@contextmanager
def dataclasses_compiled_once(saves: bool) -> Iterator[None]:
    """Keep the bytecode of generated methods from run to run. torch has thousands.

    Each is filed under its whole source, so none can be stale.
    """
    known, used = _load(), dict[str, bytes]()

    def execute(source: str, *namespaces: Any) -> None:
        if source not in used:
            used[source] = known.get(source) or marshal.dumps(compile(source, "<string>", "exec"))
        exec(marshal.loads(used[source]), *namespaces)

    with patched(dataclasses, "exec", execute):
        yield
    if saves and used.keys() - known.keys():
        _save(known | used if len(known) < _MOST_METHODS else used)


def _cache() -> Path:
    folder = os.environ.get("SHARDCHECK_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardcheck"
    )
    return Path(folder, f"dataclasses-{sys.implementation.cache_tag}-{MAGIC_NUMBER.hex()}.code")


def _load() -> dict[str, bytes]:
    with suppress(OSError, RuntimeError, EOFError):  # There may be no file yet, or no home.
        content = _cache().read_bytes()
        if content[:4] == _checksum(content[4:]):  # Damaged bytecode could do anything.
            return dict(marshal.loads(content[4:]))
    return {}


def _save(methods: dict[str, bytes]) -> None:
    content = marshal.dumps(methods)
    with suppress(OSError, RuntimeError):  # It is only a saving.
        _cache().parent.mkdir(parents=True, exist_ok=True)
        _cache().write_bytes(_checksum(content) + content)  # A torn write fails the checksum.


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "big")
