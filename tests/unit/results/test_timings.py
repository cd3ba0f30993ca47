from shardcheck.results.files import Timing
from shardcheck.results.timings import as_table, slowdowns, unmeasured


def timing(*seconds, length=10**6):
    return Timing("cpu", 2, "all_reduce", "float32", length, 2e6, list(seconds))


def test_the_fastest_round_is_compared_with_the_baselines_slowest():
    assert not slowdowns([timing(2.1, 9)], [timing(1, 2)])
    assert len(slowdowns([timing(2.3, 9)], [timing(1, 2)])) == 1


def test_what_a_baseline_lacks_is_counted():
    assert unmeasured([timing(1), timing(1, length=8)], [timing(1)]) == 1
    assert unmeasured([timing(1)], []) == 0


def test_bandwidths_come_from_the_median():
    assert as_table([timing(1e-3, 2e-3, 5e-3)])[1].split()[-4:] == ["2,000.0", "200%", "0.5", "1"]
