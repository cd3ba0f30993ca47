from contextlib import nullcontext

import pytest
import torch

from shardcheck.dry_run.validation import validate


def tensors(*lengths):
    return [torch.empty(length) for length in lengths]


def raises(message):
    return pytest.raises(ValueError, match=message) if message else nullcontext()


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "message"),
    [
        ("all_gather", [3], [12], ""),
        ("all_gather", [3], [3, 3, 3, 1], ""),
        ("gather", [3], [], ""),
        ("all_gather", [3], [10], "has 10 elements, and 4 ranks with 3 each make 12"),
        ("reduce_scatter", [10], [2], "has 10 elements"),
        ("scatter", [3, 3], [3], "2 tensors for 4 ranks"),
    ],
)
def test_the_parts_must_make_up_the_whole(op, inputs, outputs, message):
    with raises(message):
        validate(op, {}, tensors(*inputs), tensors(*outputs), 4)


@pytest.mark.parametrize(
    ("rows", "splits", "message"),
    [(8, [], ""), (6, [1, 2, 3, 0], ""), (6, [], "do not divide"), (6, [3, 3], "2 split sizes")],
)
def test_the_rows_of_an_all_to_all_must_divide_or_be_split(rows, splits, message):
    [tensor] = tensors(rows)
    arguments = {"input": tensor, "output": tensor}
    arguments |= {"input_split_sizes": splits, "output_split_sizes": splits}

    with raises(message):
        validate("all_to_all", arguments, [tensor], [tensor], 4)


def test_a_root_must_be_in_the_group():
    with raises("no rank 4"):
        validate("broadcast", {"root_rank": 4}, tensors(1), tensors(1), 4)
