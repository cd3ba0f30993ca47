import pytest

from shardcheck.protocol import wording


def test_runs_of_ranks_are_joined():
    assert wording.name_ranks([2]) == "rank 2"
    assert wording.name_ranks([5, 0, 2, 1, 7, 8]) == "ranks 0-2, 5, 7-8"


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 B"), (1023, "1023 B"), (1536, "1.50 KiB"), (80 * 2**30, "80.00 GiB")]
)
def test_bytes_get_the_largest_unit_that_fits(size, text):
    assert wording.amount(size) == text


def test_an_unknown_word_gets_the_nearest_known_one():
    assert "Did you mean 'cuda'?" in wording.unknown("backend", "CUDO", ["cpu", "cuda"])
    assert "Did you mean" not in wording.unknown("backend", "zzz", ["cpu", "cuda"])


def test_long_text_keeps_both_ends():
    assert wording.clip("abcdefghij", 4) == "ab\n[6 characters left out]\nij"
    assert wording.first_line(" one\ntwo") == "one" and len(wording.first_line("x" * 999)) == 300


def test_columns_are_aligned():
    assert wording.table([["a", "bb", ""], ["ccc", "d", "e"]]) == ["a    bb", "ccc  d   e"]


def test_a_ratio_is_explained_by_a_number_or_its_inverse():
    assert wording.meanings(0.25, {"the ranks": 4, "one": 1}, 0.01) == ["one over the ranks (4)"]
    assert wording.meanings(0.3, {"the ranks": 4}, 0.01) == []
