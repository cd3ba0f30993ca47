import pytest
import torch

from shardcheck.compare.joining import CannotJoin, join


def test_tensors_and_lists_of_samples_are_joined_inside_their_containers():
    x, names = join([(torch.zeros(1, 2), ["a"]), (torch.ones(2, 2), ["b", "c"])])

    assert (x[:, 0].tolist(), names) == ([0, 1, 1], ["a", "b", "c"])


def test_only_a_tokenizers_tensors_are_padded():
    def batches(key):
        return [{key: torch.ones(1, length, dtype=torch.int64)} for length in (1, 2)]

    assert join(batches("labels"))["labels"].tolist() == [[1, -100], [1, 1]]
    with pytest.raises(CannotJoin, match=r"shapes \(1, 1\) and \(1, 2\)"):
        join(batches("audio"))
