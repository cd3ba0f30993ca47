"""Which test follows which on a pool, so that ranks know which wide fixtures to keep."""

import itertools
from collections.abc import Generator

import pytest

from shardcheck.plugin.items import PLAN


class Schedule:
    """Follows pytest's order of tests."""

    def __init__(self, config: pytest.Config, all_fresh: bool) -> None:
        self._is_xdist_worker = hasattr(config, "workerinput")
        self._all_fresh = all_fresh
        self._successors: dict[pytest.Item, pytest.Item] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._is_xdist_worker:
            distributed = [item for item in session.items if PLAN in item.stash]
            self._successors = dict(itertools.pairwise(distributed))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if self._is_xdist_worker and nextitem and PLAN in nextitem.stash:  # It learns only that.
            self._successors = {item: nextitem}
        return (yield)

    def needs_own_pool(self, item: pytest.Item) -> bool:
        spec = item.stash[PLAN].spec
        return spec.fresh or self._all_fresh or not spec.init_group

    def next_on_pool(self, item: pytest.Item) -> pytest.Item | None:
        following = self._successors.get(item)
        if following is None or self.needs_own_pool(item) or self.needs_own_pool(following):
            return None
        return following if following.stash[PLAN].pool == item.stash[PLAN].pool else None
