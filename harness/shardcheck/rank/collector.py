"""A rank collects a file when it is first asked for a test in it."""

import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from shardcheck.protocol.messages import Address
from shardcheck.rank.address import address_of


class NotCollected(Exception):
    """This rank does not have the test that the controller asked for."""


class SkippedWhole(NotCollected):
    """The file skipped itself as it was imported."""


class Collector:
    """Finds a test by its address, and collects no more than the path to it."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._roots: list[Any] | None = None
        self._children: dict[pytest.Collector, Sequence[Any]] = {}
        self._files: dict[str, dict[str, pytest.Item]] = {}
        self._errors: list[str] = []
        session.config.pluginmanager.register(self)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None]:
        if self._roots is None:  # These are the command line's folders and files, not tests.
            self._roots = items[:]
            items.clear()
            # pytest forgets the fixtures of its first conftest files unless their folders are
            # collected by the end of this call.
            for root in self._roots:
                for child in self._expand(root) if isinstance(root, pytest.Directory) else ():
                    if isinstance(child, pytest.Directory) and child.name.startswith("test"):
                        self._expand(child)
        return (yield)

    def find(self, address: Address) -> pytest.Item:
        items, name = self.collect(address.path), address.name
        if name not in items:
            stem = name.partition("[")[0]
            others = [other for other in items if other.partition("[")[0] == stem] or list(items)
            raise NotCollected(
                f"collected other tests than pytest did: it has no {name}, but "
                f"{', '.join(others[:4]) or 'nothing'}. Test ids must not depend on the process, "
                "the rank, the time or chance."
            )
        return items[name]

    def collect(self, path: str) -> dict[str, pytest.Item]:
        if self._roots is None:
            # Whole files: an id on the command line may name a world that is not this rank's.
            files = [argument.partition("::")[0] for argument in self._session.config.args]
            self._session.perform_collect(list(dict.fromkeys(files)), genitems=False)
        if path not in self._files:
            self._errors.clear()
            absolute = Path(os.path.normpath(self._session.config.rootpath / path))
            items = list(self._walk(self._roots or [], absolute))
            if self._errors:
                raise NotCollected(f"could not collect what pytest did:\n{self._errors[0]}")
            self._files[path] = {address_of(item).name: item for item in items}
            config = self._session.config
            config.hook.pytest_collection_modifyitems(
                session=self._session, config=config, items=items
            )
        return self._files[path]

    def _walk(self, nodes: Sequence[Any], path: Path) -> Iterator[pytest.Item]:
        for node in nodes:
            if isinstance(node, pytest.Item):
                if node.path == path:
                    node.ihook.pytest_itemcollected(item=node)
                    yield node
            elif path.is_relative_to(node.path):
                yield from self._walk(self._expand(node), path)

    def _expand(self, node: pytest.Collector) -> Sequence[Any]:
        """Collects a node's children.

        Each node is made once, because fixtures and their scopes belong to the object.
        """
        if node not in self._children:
            node.ihook.pytest_collectstart(collector=node)
            try:
                report = node.ihook.pytest_make_collect_report(collector=node)
            except SystemExit as ending:  # As PyTorch's files do, where they have no device.
                kind = NotCollected if ending.code else SkippedWhole
                raise kind(f"{node.name} called sys.exit({ending.code!r}) on import") from None
            if report.skipped and isinstance(report.longrepr, tuple):
                raise SkippedWhole(report.longrepr[2].removeprefix("Skipped: "))
            if not report.passed:
                self._errors.append(str(report.longrepr))
                return []
            self._children[node] = report.result
        return self._children[node]
