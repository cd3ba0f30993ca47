"""Collects other harnesses' tests. A rank of each backend imports the file, and lists them.

What a file holds depends on the devices that it finds, and the controller has none.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from shardcheck.adoption.under_torchrun import expects_torchrun
from shardcheck.compat.pytest import hooks_without_conftests, new_function
from shardcheck.launch.fork_server import inheritance
from shardcheck.launch.pools import CannotStart, Placement, Pools
from shardcheck.plugin import conftests, items
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.items import PLAN, Plan, PoolKind
from shardcheck.plugin.parametrize import named_backends
from shardcheck.plugin.runtime import Runtime
from shardcheck.plugin.sessions import start_pool
from shardcheck.protocol.marker import WorldId
from shardcheck.protocol.messages import (
    Inheritance,
    ListedMark,
    ListedTest,
    ListTests,
    Report,
    Start,
)
from shardcheck.protocol.wording import error_in, first_line
from shardcheck.rank.address import path_of
from shardcheck.verdict.judge import judge
from shardcheck.verdict.phase import FAILURES

_Node = pytest.Item | pytest.Collector
_USUAL_SIZE = 2
_GATES = ("skip", "skipif", "xfail")
_RUN_HOOKS = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")


class AdoptedClass(pytest.Collector):
    """Stands for a test class that only the ranks have."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.children: dict[str, _Node] = {}

    def collect(self) -> list[_Node]:
        return list(self.children.values())


class AdoptedTest(pytest.Function):
    """Stands for a test that only the ranks have. It is a `Function` for the sake of plugins."""

    line = 0

    @cached_property
    def ihook(self) -> Any:  # type: ignore[override]
        """The ranks run the project's hooks, where the device and the test itself are."""
        return hooks_without_conftests(self, *_RUN_HOOKS)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, self.line, self.nodeid.partition("::")[2].replace("::", ".")


class Adoption:
    """The plugin behind `--world-adopt`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._kinds: dict[WorldId, PoolKind] = {}

    @cached_property
    def _pools(self) -> Pools:
        runtime = self._runtime
        runtime.server.inheritance = _without_what_was_lent
        place = partial(Placement.on, runtime.server)
        return Pools(place, Terminal(runtime.config), leases=runtime.shared_folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path) -> None:
        conftests.prepare_for(path, self._runtime.config.rootpath)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makemodule(self) -> Generator[None, Any, Any]:
        if module := (yield):
            module.collect = partial(self._collect, module, module.collect)
        return module

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if "_pools" in vars(self):
                self._pools.close(*self._pools.all())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        """The project's hook has marked them on the ranks. Here it finds no GPU."""
        plain = [
            i
            for i in items
            if isinstance(i, AdoptedTest) and i.stash[PLAN].pool.adopts != "harness"
        ]
        before = {item: item.own_markers[:] for item in plain}
        yield
        for item, marks in before.items():
            item.own_markers[:] = [
                m for m in item.own_markers if m in marks or m.name not in _GATES
            ]

    def _collect(
        self, module: pytest.Module, collect_here: Callable[[], Iterable[_Node]]
    ) -> list[_Node]:
        top: dict[str, _Node] = {}
        reports = self._add_listed(module, top)
        problems = {name: r.message for name, r in reports.items() if r.outcome in FAILURES}
        skips = {name: r.message for name, r in reports.items() if r.outcome == "skipped"}
        for backend, reason in skips.items():
            self._tell(f"{backend} skipped the file {module.nodeid}: {first_line(reason)}")
        if not problems and not any(report.has_others for report in reports.values()):
            if skips and not top:
                pytest.skip(next(iter(skips.values())), allow_module_level=True)
            module.obj = ModuleType(module.path.stem)  # Or a plugin that asks would import it here.
            module.obj.__file__ = str(module.path)
            return list(top.values())

        from shardcheck.adoption.adapters.registry import adapter_for

        error = "\n".join(f"on {backend}: {text}" for backend, text in problems.items())
        try:
            found = list(collect_here())
        except (Exception, pytest.skip.Exception, SystemExit):
            if problems:
                raise module.CollectError(error) from None
            raise
        others = [n for n in found if not (isinstance(n, pytest.Class) and adapter_for(n.obj))]
        if problems and (top or len(others) < len(found) or not found):
            raise module.CollectError(error)
        for backend, text in problems.items():
            cause = error_in(text)
            self._tell(f"{backend} could not import {module.nodeid}, so it is not adopted: {cause}")
        return [*top.values(), *others]

    def _tell(self, line: str) -> None:
        assert self._runtime.collected
        self._runtime.collected.skipped_files.append(line)

    def _add_listed(self, module: pytest.Module, top: dict[str, _Node]) -> dict[str, Report]:
        runtime, request = self._runtime, ListTests(path_of(module))
        sizes = runtime.options.sizes or [_USUAL_SIZE]
        if runtime.torchrun:
            sizes = [runtime.torchrun.size]
        elif not expects_torchrun(module.path, module.config.rootpath):
            sizes = []
        reports = {}
        for backend in self._backends(module):
            worlds = [WorldId(backend, self._fitting(backend, size)) for size in sizes]
            kinds = dict.fromkeys(PoolKind(world, "torchrun") for world in worlds)
            answers = [self._ask(kind, request) for kind in kinds]
            if not answers or any(t.kind == "harness" for a in answers for t in a.listed):
                answers = [self._ask(PoolKind(WorldId(backend, 1), "harness"), request)]
            reports[backend] = next((a for a in answers if a.outcome != "passed"), answers[0])
            for test in (test for answer in answers for test in answer.listed):
                self._add(module, top, backend, test)
        return reports

    def _fitting(self, backend: str, size: int) -> int:
        """A machine with one card runs such a suite on one rank."""
        runtime = self._runtime
        assert runtime.collected
        return (
            size
            if runtime.torchrun
            else min(size, runtime.device_count(runtime.collected.found[backend]))
        )

    def _backends(self, module: pytest.Module) -> list[str]:
        runtime = self._runtime
        wanted = max(runtime.options.sizes, default=_USUAL_SIZE)
        backends = [runtime.backend_for(name, wanted) for name in runtime.default_backends]
        backends += named_backends(module)
        for name in backends:
            runtime.add_backend(name)
        assert runtime.collected
        return [] if runtime.collected.error else list(dict.fromkeys(backends))

    def _ask(self, kind: PoolKind, request: ListTests) -> Report:
        try:
            pool = self._pools.warm(kind.world) if self._kinds.get(kind.world) == kind else None
            pool, self._kinds[kind.world] = (
                pool or start_pool(self._runtime, self._pools, kind),
                kind,
            )
        except CannotStart as error:
            return Report("failed", f"a rank could not start: {error.verdict.text}")
        phase = pool.run(request, self._runtime.start_timeout)
        if (verdict := judge(phase)).outcome == "failed":
            self._pools.kill(pool)
            return Report("failed", f"a rank could not import it: {verdict.text}")
        return _of_all_ranks([report for _, report in sorted(phase.reports().items())])

    def _add(
        self, module: pytest.Module, top: dict[str, _Node], backend: str, test: ListedTest
    ) -> None:
        parent: Any = module
        siblings = top
        for name in test.names[:-1]:
            parent = siblings.get(name) or siblings.setdefault(
                name, AdoptedClass.from_parent(parent, name=name)
            )
            siblings = parent.children
        world = WorldId(backend, test.size)
        function, _, parameters = test.names[-1].partition("[")
        name = f"{function}[{world}-{parameters}" if parameters else f"{function}[{world}]"
        item = siblings[name] = new_function(AdoptedTest, parent, name, lambda: None)
        item.line = test.line
        for mark in _marks(test.marks):
            item.add_marker(mark)
        try:
            spec = items.spec_of(item).adopted(test.processes)
        except ValueError as error:
            raise module.CollectError(f"{item.nodeid}: bad @pytest.mark.world: {error}") from None
        portable = "::".join([test.address.path, *test.names])
        item.stash[PLAN] = Plan(world, spec, test.address, portable, test)


def _without_what_was_lent(start: Start) -> Inheritance:
    inherited = inheritance()
    for name in conftests.lent:
        inherited.environment.pop(name, None)
    return inherited


def _of_all_ranks(reports: list[Report]) -> Report:
    """The first rank's, but a test is skipped here only if every rank would skip it."""
    report = next((each for each in reports if each.outcome in FAILURES), reports[0])
    listed = (test for each in reports for test in each.listed)
    run = {test.address for test in listed if all(mark.name != "skip" for mark in test.marks)}
    for test in report.listed:
        test.marks = [m for m in test.marks if m.name != "skip" or test.address not in run]
    return report


def _marks(listed: list[ListedMark]) -> Iterator[pytest.MarkDecorator]:
    for mark in listed:
        if mark.name == "xfail" and mark.kwargs.get("raises"):
            mark.kwargs["raises"] = BaseException  # The ranks have the class, and judge by it.
        yield getattr(pytest.mark, mark.name).with_args(*mark.args, **mark.kwargs)
