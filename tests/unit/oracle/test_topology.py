import pytest

from shardcheck.oracle.topology import Topology


def test_ranks_along_the_other_dimensions_share_a_batch():
    topology = Topology(6, {"dp": -1, "tp": 2}, "dp")

    assert list(map(topology.index, range(6))) == [0, 0, 1, 1, 2, 2]
    assert (topology.leaders, topology.others) == ([0, 2, 4], ("tp",))
    assert topology.apart(0, 3) == ["dp", "tp"]


def test_an_unknown_dimension_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'dp'"):
        Topology(4, {"dp": 2, "tp": 2}, "ddp")
