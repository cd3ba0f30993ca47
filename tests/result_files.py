"""Result files for tests to read: the stored samples, and ones made up."""

from paths import TESTS
from shardcheck.results.files import Result, Run, Writer

FORMATS = TESTS / "formats"
HOSTILE = "<img src=x onerror=document.title='owned'></script> | *bold* [link](x)"


def saved(path, backend="cpu", torch="2.13.0", complete=True, **outcomes):
    tests = [
        Result(f"fsdp2/test_{name[0]}.py::{name}", backend, 2, outcome)
        for name, outcome in outcomes.items()
    ]
    for test in tests:
        if test.outcome == "failed":
            test.reason, test.detail = HOSTILE, f"the whole traceback {HOSTILE}"
    run = Run(complete=complete, backends=[{"name": backend, "versions": {"torch": torch}}])
    run.planned = [[test.id, backend, 2] for test in tests]
    run.tests = [test for test in tests if test.outcome != "not run"]
    Writer(path).write(run)
    return str(path)
