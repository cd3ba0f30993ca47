"""Describes a file's adopted tests to the controller, which does not import it for them."""

from collections.abc import Iterator

import pytest

from shardcheck.adapters.adapter import Adapter, Shape
from shardcheck.compat.pytest import expected_failure, reason_to_skip
from shardcheck.protocol.messages import ListedMark, ListedTest
from shardcheck.rank.address import address_of

_EVALUATED = ("skip", "skipif", "xfail", "parametrize", "usefixtures")


def describe(item: pytest.Function, adapter: Adapter, shape: Shape) -> ListedTest:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    names = adapter.names(item, [*classes, item.name])
    path, line, _ = item.reportinfo()
    line = line if str(path) == str(item.path) else None
    return ListedTest(address_of(item), names, line or 0, *shape, list(_marks(item)))


def _marks(item: pytest.Function) -> Iterator[ListedMark]:
    """Conditions are evaluated here, where the device is."""
    if (reason := reason_to_skip(item)) is not None:
        yield ListedMark("skip", [], {"reason": reason})
    if arguments := expected_failure(item):
        yield ListedMark("xfail", [], arguments)
    for mark in item.iter_markers():
        if mark.name not in _EVALUATED:
            yield ListedMark(mark.name, list(mark.args), dict(mark.kwargs))
