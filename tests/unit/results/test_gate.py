import pytest

from shardcheck.results import gate
from shardcheck.results.files import Result


def test_floors_are_read_with_any_spacing():
    assert gate.parse(" cpu = 5, cuda=7,") == {"cpu": 5, "cuda": 7}
    with pytest.raises(ValueError, match="BACKEND=COUNT"):
        gate.parse("cpu")


def test_only_distinct_tests_that_ran_on_the_device_count():
    results = [Result("a", "sim", 2, "passed")] * 2 + [Result("b", "sim", 2, "skipped")]
    results.append(Result("c", "sim", 2, "passed", touched_device=False))

    assert gate.shortfalls({"sim": 2}, results) == ["sim executed 1 tests, and 2 are required"]
    assert gate.shortfalls({"sim": 1}, results) == []
