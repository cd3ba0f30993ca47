"""For the checkout only. It is not shipped, so the suites must not need it."""

from importlib.util import find_spec

if find_spec("shardcheck") is None:
    import pytest

    raise pytest.UsageError(
        "shardcheck is not installed here. Run ci/run-suites, or pip install -e ."
    )
