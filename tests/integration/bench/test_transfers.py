"""The data of the large suites and of `shardcheck bench` show each way to spoil a collective."""

import pytest
import torch

from shardcheck.bench.collectives import bus_factor
from shardcheck.bench.transfers import Transfer

CHUNK = 2**16
FAULTS = {
    "lost": lambda buffer: buffer[CHUNK : CHUNK + 1].zero_(),
    "repeated": lambda buffer: buffer[4 * CHUNK : 5 * CHUNK].copy_(buffer[:CHUNK]),
    "misplaced": lambda buffer: buffer[1:-64].copy_(buffer[1:-64].roll(CHUNK)),
    "overrun": lambda buffer: buffer[-64].fill_(1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_each_fault_shows(world, dtype):
    for collective in ("all_reduce", "all_gather", "reduce_scatter"):
        for spoil in FAULTS.values():
            (transfer := Transfer(world, collective, 8 * CHUNK, dtype, offset=1)).start()
            transfer.check()

            spoil(transfer._buffers[0])

            with pytest.raises(AssertionError, match=collective):
                transfer.check()


def test_bus_bandwidth_is_as_in_nccl_tests():
    collectives = "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"

    assert [bus_factor(each, 4) for each in collectives] == [1.5, 0.75, 0.75, 0.75, 1, 1]


def test_a_ranks_piece_is_rounded_to_16_bytes_as_in_nccl_tests():
    from shardcheck.bench.collectives import elements

    assert [elements("all_gather", length, 3, 4) for length in (16, 100, 4096)] == [4, 8, 340]
    assert elements("all_reduce", 100, 3, 4) == 25
