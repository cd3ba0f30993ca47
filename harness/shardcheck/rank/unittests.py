"""A `unittest.TestCase` on a rank. unittest decides an outcome alone, and ranks decide together."""

import inspect
from collections.abc import Generator
from functools import partial, wraps
from typing import Any

import pytest

from shardcheck.compat.pytest import is_unittest, raise_stored_error
from shardcheck.rank.fixtures import WORLD

_EXPECTS_FAILURE = "__unittest_expecting_failure__"


def mark_as_unittest_would(test: Any, item: pytest.Item) -> None:
    """Put the test's skip or expected failure on the item, as a mark of pytest's."""
    owners = test.cls, getattr(test.cls, test.originalname)
    if skipped := next((o for o in owners if getattr(o, "__unittest_skip__", False)), None):
        item.add_marker(pytest.mark.skip(reason=skipped.__unittest_skip_why__))
    if any(getattr(owner, _EXPECTS_FAILURE, False) for owner in owners):
        item.add_marker(pytest.mark.xfail(reason="unittest.expectedFailure", strict=True))


class UnittestRunner:
    """A pytest plugin that has such a test raise, as any other does."""

    def __init__(self, gives_world: bool) -> None:
        self._gives_world = gives_world

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_unittest(item):
            mark_as_unittest_would(item, item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None]:
        __tracebackhide__ = True
        if not is_unittest(item):
            return (yield)
        case, method = item.instance, item.obj
        if self._gives_world:
            case.world = item.config.stash[WORLD]
            if "world" in inspect.signature(method).parameters:
                method = wraps(method)(partial(method, world=case.world))
        if getattr(method, _EXPECTS_FAILURE, False):
            method = wraps(method)(partial(method))
            setattr(method, _EXPECTS_FAILURE, False)
        setattr(case, _EXPECTS_FAILURE, False)
        item.obj = method
        yield
        raise_stored_error(item)
