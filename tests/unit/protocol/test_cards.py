import pytest

from shardcheck.protocol import cards


def test_a_card_is_named_in_any_case_and_an_unknown_one_lists_the_others():
    assert cards.CARDS[cards.parse(" a100 ")].capability == (8, 0)
    with pytest.raises(ValueError, match=r"Choose from: .*H100"):
        cards.parse("GTX")
