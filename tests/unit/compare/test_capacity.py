from shardcheck.compare.capacity import shortage


def test_what_is_short_is_shown_with_its_arithmetic():
    assert shortage(1000, steps=3, free=40_000) == ""
    assert "x 10 copies" in shortage(1000, steps=3, free=39_999)
    assert "of memory for the reference" in shortage(10**14, steps=3, free=10**18)
