import numpy

from shardcheck.dry_run.memory import Interval, MemoryLog

NEVER = 2**63 - 1
FIELDS = [(name, "int64") for name in ("size", "line", "allocated", "released", "purpose")]
ROWS = [
    (100, 1, 0, NEVER, 0),
    (30, 2, 1, 5, 0),
    (30, 2, 2, 6, 0),
    (50, 0, 3, 4, 1),
    (10, 3, 7, NEVER, 0),
]
STRETCHES = [Interval(0, 0, "other"), Interval(1, 1, "activations"), Interval(7, 2, "activations")]
LOG = MemoryLog(numpy.array(ROWS, FIELDS), STRETCHES, {0: "gradients"}, ["", "a:1", "a:2", "a:3"])


def test_the_peak_is_split_by_kind_and_by_line():
    kinds = {kind: size for kind, size in LOG.at_peak().items() if size}

    assert (LOG.peak, LOG.moment()) == (210, "in step 1, at a:2")
    assert kinds == {"parameters": 50, "gradients": 100, "activations": 60}
    assert LOG.largest() == [[100, 1, "gradients", "a:1"], [60, 2, "activations", "a:2"]]


def test_a_request_is_named_with_what_was_in_use():
    assert LOG.request(2) == "in step 1, at a:2, which asks for 30 B with 130 B in use"
    assert LOG.request(0).startswith("before the first step, at a:1")


def test_the_timeline_covers_the_step_of_the_peak():
    assert list(map(sum, LOG.timeline())) == [130, 160, 210, 160, 130, 100]
