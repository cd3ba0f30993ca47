"""In PyTorch's harness a child's exit code says how its test ended."""

import sys
import unittest
from collections.abc import Iterator
from contextlib import contextmanager

from shardcheck.adoption.adapters.pytorch.cases import DISTRIBUTED


@contextmanager
def reading_exit_code(allowed: list[int] | None) -> Iterator[None]:
    """Turns `sys.exit` into a skip, a success or a failure. None allows any code."""
    __tracebackhide__ = True
    try:
        yield
    except SystemExit as ending:
        for skip in sys.modules[DISTRIBUTED].TEST_SKIPS.values():
            if ending.code == skip.exit_code and ending.code not in (allowed or ()):
                raise unittest.SkipTest(skip.message) from None
        if allowed is not None and (ending.code or 0) not in allowed:
            raise
