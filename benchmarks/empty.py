"""Empty tests, plain and on ranks. Apart from costs.py, so that its pools need not collect them."""

import time

import pytest

TURNS = pytest.mark.parametrize("turn", range(1001))


@TURNS
def test_plain(turn, request):
    if turn % 1000 == 0:
        request.node.user_properties.append(("clock", time.time()))


@pytest.mark.world(size=4)
@TURNS
def test_empty(turn, request):
    test_plain(turn, request)
