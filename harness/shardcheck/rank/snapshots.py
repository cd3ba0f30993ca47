"""Under EXPECTTEST_ACCEPT, ranks only say what they saw. pytest rewrites each snapshot once."""

import os
import sys
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.messages import InlineSnapshot


def intercept(seen: list[InlineSnapshot]) -> None:
    if not os.environ.get("EXPECTTEST_ACCEPT"):
        return
    import expecttest

    def note(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        if options.get("expect_filters"):
            actual = expecttest.replace_many(options["expect_filters"], actual)
        caller, position = sys._getframe(1 + skip), options.get("pos")
        path = position.filename if position else caller.f_code.co_filename
        line = position.lineno if position else caller.f_lineno
        seen.append(InlineSnapshot(path, line, actual, expect))

    patches.replace(Reason.SNAPSHOTS, expecttest, "assert_expected_inline", note)
