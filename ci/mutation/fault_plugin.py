"""A pytest plugin that puts one fault into torch on the ranks, or notes the lines each test runs.

PYTEST_DONT_REWRITE
It swaps the code of live functions, so the installed torch is never changed.
"""

import gc
import json
import os
import sys
import threading
from collections.abc import Generator, Iterator
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import faults
import pytest

import shardcheck

ORDER, LINES = "MUTATION_FAULT", "MUTATION_LINES"
"""Variables that name the file with the current fault, and the folder for the lines reached."""
_originals: dict[FunctionType, CodeType] = {}
_current = ""
_FILES = {
    str(path): path.relative_to(faults.folder())
    for part in faults.PARTS
    for path in faults.paths(part)
}
_WRAPPERS = (property, cached_property, staticmethod, classmethod, type(cache(print)), dict)
_PACKAGES = ("torch.distributed", "torch.nn.parallel")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    global _current
    if not (shardcheck.on_rank() and ORDER in os.environ):
        return
    if (order := Path(os.environ[ORDER]).read_text()) != _current:
        _current = order
        while _originals:
            function, code = _originals.popitem()
            function.__code__ = code
        if fault := json.loads(order):
            _inject(faults.Fault(**fault))


def _inject(fault: faults.Fault) -> None:
    path = faults.folder() / fault.file
    module = compile(faults.mutated(path.read_text(), fault), str(path), "exec")
    codes = {(code.co_name, code.co_firstlineno): code for code in _nested(module)}
    name = fault.file.removesuffix(".py").replace("/", ".")
    for function in _functions(import_module(f"torch.{name}")):
        old = function.__code__
        new = codes.get((old.co_name, old.co_firstlineno))
        if old.co_filename == str(path) and new and new.co_freevars == old.co_freevars:
            _originals[function] = old
            function.__code__ = new


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(module: Any) -> Iterator[FunctionType]:
    """Every function that the module holds, through classes, properties, caches and decorators."""
    queue, seen = list(vars(module).values()), set()
    while queue:
        value = queue.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            yield value
            queue += [*vars(value).values(), *gc.get_referents(*value.__closure__ or ())]
        elif isinstance(value, type) and value.__module__.startswith(_PACKAGES):
            queue += vars(value).values()
        elif isinstance(value, _WRAPPERS):
            queue += gc.get_referents(value)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    folder = os.environ.get(LINES)
    if not (folder and shardcheck.on_rank()):
        return (yield)
    lines: set[tuple[str, int]] = set()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        return on_line if frame.f_code.co_filename in _FILES else None

    import torch

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # Tracing is per thread.
            return (yield)
    finally:
        sys.settrace(None)
        reached = [f"{_FILES[file]}:{line}" for file, line in lines]
        with open(Path(folder, f"{os.getpid()}.jsonl"), "a") as log:
            log.write(json.dumps([item.nodeid, reached]) + "\n")
