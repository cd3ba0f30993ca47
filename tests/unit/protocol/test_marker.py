import pytest

from shardcheck.protocol.marker import WorldSpec


def test_the_nearest_marker_wins_and_needs_add_up():
    spec = WorldSpec.parse([{"size": 4, "needs": "bf16"}, {"size": [2, 3], "needs": ["streams"]}])

    assert (spec.size, spec.needs) == ((4,), ("bf16", "streams"))


@pytest.mark.parametrize(
    ("marker", "requested", "sizes"),
    [
        ({}, [], [2]),
        ({"min_size": 5, "multiple_of": 2}, [], [6]),
        ({"multiple_of": 2}, [1, 2, 3, 4], [2, 4]),
        ({"size": [3, 3]}, [2], [3]),
    ],
)
def test_sizes_follow_the_marker_and_then_the_request(marker, requested, sizes):
    assert WorldSpec.parse([marker]).sizes(requested) == sizes


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ({"sise": 2}, "Did you mean 'size'"),
        ({"size": True}, "whole number"),
        ({"size": 3, "multiple_of": 2}, "contradicts"),
        ({"timeout": float("nan")}, "positive"),
        ({"needs": "bf61"}, "unknown capability"),
    ],
)
def test_a_wrong_marker_says_why(marker, message):
    with pytest.raises(ValueError, match=message):
        WorldSpec.parse([marker])
