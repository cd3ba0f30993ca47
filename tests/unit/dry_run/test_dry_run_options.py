from argparse import ArgumentTypeError, Namespace

import pytest

from shardcheck.cli import CommandError
from shardcheck.cli.dry_run import layout_of, size_in_bytes


def layout(size=None, nodes="1:1", local_size=None):
    return layout_of(Namespace(world_size=size, nnodes=nodes, nproc_per_node=local_size))


def test_sizes_take_binary_and_decimal_units():
    sizes = list(map(size_in_bytes, ("80GiB", " 80 gib", "80G", "80GB", "0.5MiB")))

    assert sizes == [80 * 2**30] * 3 + [80 * 10**9, 2**19]


@pytest.mark.parametrize("text", ["80", "0GiB", "-1GiB", "GiB", "1e400GiB", "9" * 400 + "GiB"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(ArgumentTypeError, match="such as 80GiB"):
        size_in_bytes(text)


def test_a_node_has_eight_ranks_unless_that_does_not_fit():
    assert [layout(512), layout(12), layout(nodes="4"), layout()] == [
        *((512, 8), (12, 6), (32, 8), (2, 2))
    ]
    assert [layout(16, "4"), layout(nodes="3", local_size="4")] == [(16, 4), (12, 4)]


@pytest.mark.parametrize("given", [(10, "4"), (16, "2", "4"), (10, "1", "4"), (2**20,)])
def test_sizes_that_do_not_agree_or_are_too_large_are_refused(given):
    with pytest.raises(CommandError):
        layout(*given)
