"""Collects other harnesses' tests. A rank of each backend imports the file, and lists them.

What a file holds depends on the devices that it finds, and the controller has none.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import pytest

from shardcheck.compat.pytest import new_function
from shardcheck.launch.pool import Pool
from shardcheck.launch.pools import CannotStart, Placement, Pools
from shardcheck.plugin import items
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.items import PLAN, Plan, PoolKind
from shardcheck.plugin.parametrize import named_backends
from shardcheck.plugin.runtime import Runtime
from shardcheck.plugin.sessions import start_pool
from shardcheck.protocol.marker import WorldId
from shardcheck.protocol.messages import ListedMark, ListedTest, ListTests, Report
from shardcheck.rank.address import path_of
from shardcheck.verdict.judge import judge
from shardcheck.verdict.phase import FAILURES

_Node = pytest.Item | pytest.Collector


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

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, self.line, self.nodeid.partition("::")[2].replace("::", ".")


class Adoption:
    """The plugin behind `--world-adopt`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @cached_property
    def _pools(self) -> Pools:
        runtime = self._runtime
        place = partial(Placement.on, runtime.server)
        return Pools(place, Terminal(runtime.config), leases=runtime.shared_folder)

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

    def _collect(
        self, module: pytest.Module, collect_here: Callable[[], Iterable[_Node]]
    ) -> list[_Node]:
        top: dict[str, _Node] = {}
        reports = self._add_listed(module, top)
        problems = {name: r.message for name, r in reports.items() if r.outcome in FAILURES}
        if not problems and not any(report.has_others for report in reports.values()):
            if skip := next(
                (r for r in reports.values() if r.outcome == "skipped" and not top), None
            ):
                pytest.skip(skip.message, allow_module_level=True)
            return list(top.values())

        from shardcheck.adapters.registry import adapter_for

        try:
            found = list(collect_here())
        except (Exception, pytest.skip.Exception, SystemExit):
            if problems or not top:
                raise
            self._add_listed(module, top, others=True)  # Only a rank can import it.
            return list(top.values())
        others = [n for n in found if not (isinstance(n, pytest.Class) and adapter_for(n.obj))]
        # A file that has none of these tests need not be importable on a rank.
        if problems and (top or len(others) < len(found) or not found):
            raise module.CollectError("\n".join(f"on {b}: {text}" for b, text in problems.items()))
        return [*top.values(), *others]

    def _add_listed(
        self, module: pytest.Module, top: dict[str, _Node], others: bool = False
    ) -> dict[str, Report]:
        request = ListTests(path_of(module), others)
        reports = {backend: self._ask(backend, request) for backend in self._backends(module)}
        for backend, report in reports.items():
            for test in report.listed:
                self._add(module, top, backend, test)
        return reports

    def _backends(self, module: pytest.Module) -> list[str]:
        runtime = self._runtime
        backends = [*runtime.default_backends, *named_backends(module)]
        for name in backends:
            runtime.add_backend(name)
        assert runtime.collected
        return [] if runtime.collected.error else list(dict.fromkeys(backends))

    def _ask(self, backend: str, request: ListTests) -> Report:
        world = WorldId(backend, 1)
        try:
            pool: Pool = self._pools.warm(world) or start_pool(
                self._runtime, self._pools, PoolKind(world, adopts=True)
            )
        except CannotStart as error:
            return Report("failed", f"a rank could not start: {error.verdict.text}")
        phase = pool.run(request, self._runtime.start_timeout)
        if (verdict := judge(phase)).outcome == "failed":
            self._pools.kill(pool)
            return Report("failed", f"a rank could not import it: {verdict.text}")
        return phase.reports()[0]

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


def _marks(listed: list[ListedMark]) -> Iterator[pytest.MarkDecorator]:
    for mark in listed:
        if mark.name == "xfail" and mark.kwargs.get("raises"):
            mark.kwargs["raises"] = BaseException  # The ranks have the class, and judge by it.
        yield getattr(pytest.mark, mark.name).with_args(*mark.args, **mark.kwargs)
