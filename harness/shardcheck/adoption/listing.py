"""Describes a file's adopted tests to the controller, which does not import it for them."""

from collections.abc import Iterator

import pytest

from shardcheck.adoption.adapters.adapter import Adapter, Requirements
from shardcheck.compat.pytest import expected_failure, reason_to_skip
from shardcheck.protocol.messages import Adopts, ListedMark, ListedTest
from shardcheck.rank.address import address_of

_EVALUATED = ("skip", "skipif", "xfail", "parametrize", "usefixtures")


def describe(
    item: pytest.Function, kind: Adopts, shape: Requirements, adapter: Adapter | None = None
) -> ListedTest:
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)] + [item.name]
    names = adapter.names(item, names) if adapter else names
    return ListedTest(kind, address_of(item), names, line_of(item), *shape, list(_marks(item)))


def line_of(item: pytest.Item) -> int:
    """Returns a test's line, counted from 0. A test that is inherited from another file gets 0."""
    path, line, _ = item.reportinfo()
    return line or 0 if str(path) == str(item.path) else 0


def _marks(item: pytest.Function) -> Iterator[ListedMark]:
    """Conditions are evaluated here, where the device is."""
    if (reason := reason_to_skip(item)) is not None:
        yield ListedMark("skip", [], {"reason": reason})
    if arguments := expected_failure(item):
        yield ListedMark("xfail", [], arguments)
    for mark in item.iter_markers():
        if mark.name not in _EVALUATED:
            yield ListedMark(mark.name, list(mark.args), dict(mark.kwargs))
