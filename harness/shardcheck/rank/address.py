"""The name by which the controller and the ranks know one test."""

import os
from functools import cache

import pytest

from shardcheck.protocol.messages import Address

_relative = cache(os.path.relpath)


def address_of(item: pytest.Item) -> Address:
    """Returns the address by which the controller and the ranks name a test.

    Both sides read it before plugins modify the items.
    """
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]
    return Address(path_of(item), "::".join(names))


def path_of(node: pytest.Item | pytest.Module) -> str:
    return _relative(node.path, node.config.rootpath)
