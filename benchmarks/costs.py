"""What speed.py times, beside the work that it shares with the peers."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@pytest.mark.world(size=4)
@pytest.mark.parametrize("turn", range(6))
def test_fails(turn):
    raise AssertionError


FAULTS = {
    "exception": lambda: 1 / 0,
    "crash": os.abort,
    "leaving": lambda: None,
    "mismatch": lambda: dist.broadcast(torch.ones(1), 0),
    "cycle": lambda: dist.recv(torch.ones(1), 0),
}


@pytest.mark.world(size=4)
@pytest.mark.parametrize("fault", FAULTS)
def test_verdict(world, fault):
    (FAULTS[fault] if world.rank == 3 else dist.barrier)()


@pytest.mark.world(size=[4, 8, 16, 32], fresh=True)
@pytest.mark.parametrize("turn", range(5))
def test_size(world, turn, record_property):
    dist.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    kilobytes = sum(int(line.split()[1]) for line in lines if line.startswith("Private"))
    record_property("megabytes", kilobytes / 1024 + world.rank * 1e-9)  # Equal values would merge.
