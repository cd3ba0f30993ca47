"""A test's result must not depend on what ran before it on these ranks.

After each test, whatever differs from what is expected is put back or, failing that, reported.
A change made while a wide fixture is set up is expected until that fixture is torn down.
"""

import ctypes
import gc
import itertools
import os
import random
import sys
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import pytest
import torch
import torch.distributed as dist

from shardcheck.compat import c10d, dtensor, dynamo, torch_state
from shardcheck.compat.pytest import is_builtin
from shardcheck.rank.fixtures import is_ours
from shardcheck.rank.patch_origin import PatchOrigin
from shardcheck.rank.patch_watcher import ABSENT, watcher
from shardcheck.rank.settings import settings
from shardcheck.world import World
from shardcheck.world.threads import busy_threads, owners

SEED = 0
_KEPT = "the children of a class"
State = dict[tuple[str, Any], Any]
"""Keyed by the kind of thing and which one. What does not exist has no entry."""


class NoIsolation:
    """Lets each test find what the last one left, as under plain pytest."""

    def __init__(self) -> None:
        self.destroyed_by: dict[str, str] = {}
        """For the name of each group that was destroyed, the test that made it."""

    def importing(self, path: str) -> AbstractContextManager[None]:
        return nullcontext()

    def before(self, test: str, path: str, serial: int) -> None: ...

    def after(self) -> list[str]:
        return []

    def destroyed_but_held(self) -> list[str]:
        return []


class Isolation(NoIsolation):
    """A pytest plugin that gives each test on a rank the state that the first one had."""

    def __init__(self, world: World, store: dist.Store) -> None:
        super().__init__()
        self._world, self._store = world, store
        self._default_group = dist.group.WORLD
        self._settings = settings(world.device.type)
        self._hooks = torch_state.global_hooks()
        watcher.changes()  # What the vendor's import patched is not a leak.
        watcher.watch_new()
        self._patched: State = {}
        self._stream = world.backend.current_stream()
        self._base: State = {}
        self._base = self._read()
        self._fixtures: dict[object, State] = {}
        self._test = ""
        self._destroyed: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()
        self._destroyed_groups = False
        self._cleanings = itertools.count(1)
        self._files: dict[str, State] = {}
        self._file = ""
        self._test_files: set[Path] = set()
        self._older_modules = set(sys.modules)

    def _read(self) -> State:
        for key, (old, new) in watcher.changes().items():
            self._base.setdefault(("patch", key), old)
            self._patched["patch", key] = new
        state = self._read_settings() | self._patched
        state.update({("variable", name): value for name, value in os.environb.items()})
        state.pop(("variable", b"PYTEST_CURRENT_TEST"), None)
        state.update({("group", group): True for group in c10d.groups()})
        state.update({("mode", name): True for name in torch_state.active_modes()})
        state.update({("hook", (n, k)): True for n, hooks in self._hooks.items() for k in hooks})
        state.update({("thread", thread): True for thread in busy_threads() if not thread.daemon})
        return state

    @contextmanager
    def _changes(self, into: State) -> Iterator[None]:
        before = self._read()
        try:
            yield
        finally:
            after = self._read()
            before = {key: self._base[key] for key in self._patched} | before
            into.update({key: after.get(key, ABSENT) for key in _differences(before, after)})

    @contextmanager
    def importing(self, path: str) -> Iterator[None]:
        """A file's settings hold for its own tests. What else its imports change holds for all."""
        self._file = ""
        self._restore()
        changes: State = {}
        with self._changes(changes):
            yield
        watcher.watch_new()
        own = self._files.setdefault(path, {})
        for key, value in changes.items():
            (own if key[0] == "setting" and key[1] != "import path" else self._base)[key] = value
        self._older_modules = set(sys.modules)
        gc.collect()
        if not self._fixtures:
            gc.freeze()  # Imports stay for good, so the collection after each test can skip them.

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._test_files.add(item.path)

    def before(self, test: str, path: str, serial: int) -> None:
        self._test = test
        previous, self._file = self._files.get(self._file), path
        if previous or self._files.get(path):
            self._restore()
        if self._default_group is not None:
            c10d.name_new_groups_apart(self._store, serial)
        self._seed()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if is_builtin(fixturedef) or is_ours(fixturedef):
            return (yield)
        if fixturedef.scope == "function":
            with owners.setting_up("fixture"):
                return (yield)
        self._seed()
        try:
            changes = self._fixtures.setdefault(fixturedef, {})
            with self._changes(changes), owners.setting_up("wide fixture"):
                return (yield)
        finally:
            self._seed()  # The first test to use it must start like the later ones.

    @contextmanager
    def apart_from_fixtures(self, kept: bool) -> Iterator[None]:
        """Give the block the settings of a new process. What it changes may be `kept`."""
        outer = self._read_settings()
        own = self._fixtures.setdefault(_KEPT, {}) if kept else {}
        self._write_settings(self._base | self._files.get(self._file, {}) | own)
        self._seed()
        try:
            with self._changes(own) if kept else nullcontext():
                yield
        finally:
            self._write_settings(outer)

    def stop_keeping(self) -> None:
        self._fixtures.pop(_KEPT, None)

    def _read_settings(self) -> State:
        return {("setting", name): item.read() for name, item in self._settings.items()}

    def _write_settings(self, wanted: State) -> None:
        for key, value in self._read_settings().items():
            if value != wanted[key]:
                self._settings[key[1]].write(wanted[key])

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._fixtures.pop(fixturedef, None)

    def after(self) -> list[str]:
        """Clean up after a test, and return what could not be cleaned."""
        leaks = self._restore()
        daemons = (thread for thread in owners.end_test(self._test) if thread.daemon)
        leaks += [
            f"left the thread {thread.name} running, which communicates" for thread in daemons
        ]
        if self._world.backend.current_stream() != self._stream:
            leaks.append("left another stream current")
        if leaks:
            return leaks
        dynamo.reset()
        dtensor.clear_caches(self._world.device)
        if not self._fixtures:
            dtensor.forget_meshes()
        watcher.watch_new()
        if len(self._older_modules) != len(sys.modules):
            self._older_modules = set(sys.modules)
        gc.collect()  # Sharded models are cycles, and hold their groups and device memory.
        if self._destroyed_groups:
            self._destroyed_groups = False
            dtensor.release_destroyed_groups(gc.get_objects())
        if next(self._cleanings) % _TESTS_PER_TRIM == 0:
            _return_free_pages()
        return []

    def destroyed_but_held(self) -> list[str]:
        return list(self._destroyed)

    def _restore(self) -> list[str]:
        actual = self._read()
        expected = self._base | self._files.get(self._file, {})
        for changes in self._fixtures.values():
            expected |= changes
        leaks = []
        # Newest first, and so in one order on all ranks: NCCL's groups wait for each other to end.
        for key in _differences(expected, actual)[::-1]:
            wanted, value = expected.get(key, ABSENT), actual.get(key, ABSENT)
            if self._is_a_librarys_own(*key, wanted, value):
                self._base[key] = value
            elif leak := self._put_back(*key, wanted):
                leaks.append(leak)
        return sorted(leaks)

    def _is_a_librarys_own(self, kind: str, which: Any, wanted: Any, value: Any) -> bool:
        authorship = PatchOrigin(self._test_files, self._older_modules)
        if kind == "hook" and wanted is ABSENT:
            return authorship.came_with_an_import(self._hooks[which[0]][which[1]])
        if kind != "patch" or value is ABSENT:
            return False
        owner, name = which
        inherited = any(hasattr(base, name) for base in getattr(owner, "__bases__", ()))
        return authorship.is_a_librarys_own(owner, value, wanted is ABSENT and not inherited)

    def _put_back(self, kind: str, which: Any, wanted: Any) -> str | None:
        """Returns the leak, if it cannot."""
        match kind:
            case "setting":
                self._settings[which].write(wanted)
            case "variable" if wanted is ABSENT:
                del os.environb[which]
            case "variable":
                os.environb[which] = wanted
            case "group" if which is self._default_group:
                return "destroyed the default process group"
            case "group" if wanted is ABSENT and self._default_group is dist.group.WORLD:
                self.destroyed_by[which.group_name] = self._test
                self._destroyed[which.group_name] = which
                dist.destroy_process_group(which)
                self._destroyed_groups = True
            case "patch":
                owner, name = which
                return f"patched {getattr(owner, '__qualname__', owner.__name__)}.{name}"
            case "hook" if wanted is ABSENT:
                return f"left one of torch's {which[0]} registered"
            case "mode" if wanted is ABSENT:
                return f"left {which} active"
            case "thread" if wanted is ABSENT:
                return f"left the thread {which.name} running"
        return None

    def _seed(self) -> None:
        random.seed(SEED)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(SEED)
        torch.default_generator.manual_seed(SEED)  # `torch.manual_seed` formats a stack trace.
        self._world.backend.seed(SEED)


_TESTS_PER_TRIM = 64


def _differences(old: State, new: State) -> list[tuple[str, Any]]:
    def differs(key: tuple[str, Any]) -> bool:
        a, b = old.get(key, ABSENT), new.get(key, ABSENT)
        return a is not b and (key[0] == "patch" or a != b)

    return list(filter(differs, old | new))


def _return_free_pages() -> None:
    """glibc keeps freed tensors' blocks, and small allocations make them too short to reuse."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
