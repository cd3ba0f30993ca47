"""Runs the checks as tests. `score.py` reads their outcomes."""

import data_parallel  # noqa: F401
import experts  # noqa: F401
import pipelines  # noqa: F401
import pytest
import resuming  # noqa: F401
import tensor_parallel  # noqa: F401
from reports import REPORTS

from shardcheck import ParityError

CHECKS = [
    pytest.param(report, marks=pytest.mark.world(size=report.ranks), id=name)
    for name, report in REPORTS.items()
    if not report.commands
]


@pytest.mark.parametrize("twin", ["correct", "faulty"])
@pytest.mark.parametrize("report", CHECKS)
def test(world, report, twin):
    try:
        report.program(world, twin == "faulty")
        return
    except ParityError as error:
        message = f"ParityError: {error}"
    pytest.fail(message, pytrace=False)  # With no source in it, which a cause might match.
