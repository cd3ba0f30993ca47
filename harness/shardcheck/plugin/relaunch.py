"""A test may start its other ranks by running pytest's own command again, as Lightning does.

That pytest then runs just this test, and reports nothing.
"""

import os
from collections.abc import Generator
from typing import Any

import pytest

from shardcheck.rank.options import switch_off_what_happens_once

_CURRENT_TEST = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]


class Relaunch:
    """The plugin for a pytest that a test starts as its child, with --world-adopt."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        if _CURRENT_TEST:
            switch_off_what_happens_once(config)
            config.args[:] = [str(config.rootpath / _CURRENT_TEST)]
            for name in [name for name in vars(config.option) if name.startswith("shardcheck_")]:
                setattr(config.option, name, None)
        return (yield)
