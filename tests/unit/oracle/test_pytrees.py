from collections import UserDict
from dataclasses import dataclass

import torch

from shardcheck.oracle.pytrees import map_tensors, tensors_in


@dataclass(frozen=True)
class Pair:
    name: str
    parts: object


def test_containers_that_torch_does_not_know_are_mapped_and_left_unchanged():
    tree = [Pair("a", UserDict(x=torch.tensor(1))), torch.tensor(2)]

    doubled = map_tensors(lambda tensor: 2 * tensor, tree)

    assert [[*map(int, tensors_in(each))] for each in (tree, doubled)] == [[1, 2], [2, 4]]
    assert doubled[0].name == "a"
