"""Faults that only a real device shows. Each must get its own verdict, and not the time-out's."""

import subprocess
import sys

import pytest

SOURCE = """
import pytest, torch, torch.distributed as dist

def test_crossed_groups(world):
    x, groups = torch.ones(4, device=world.device), [dist.new_group(), dist.new_group()]
    for group in (*groups, *groups[:: 1 - 2 * world.rank]):
        dist.all_reduce(x, group=group)
    x.sum().item()

def test_all_receive(world):
    dist.recv(x := torch.ones(4, device=world.device), 1 - world.rank)
    x.sum().item()

@pytest.mark.world(size=3)
def test_cycle(world):
    groups = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
    dist.all_reduce(torch.ones(4, device=world.device), group=groups[world.rank])

def test_index(world):
    x = torch.ones(4, device=world.device)
    dist.all_reduce(x.gather(0, torch.tensor([9 * world.rank], device=world.device)))
    x.sum().item()
"""


@pytest.mark.parametrize("name", ["crossed_groups", "all_receive", "cycle", "index"])
def test_a_fault_is_named(name, tmp_path, pytestconfig):
    backend = pytestconfig.getini("world_backends")
    (tmp_path / "test_it.py").write_text(SOURCE)
    options = f"--world-backends={backend}", "--world-timeout=15", f"test_it.py::test_{name}"

    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )

    asserts = "`aten.gather` raises" if backend.startswith("cuda") else "out of bounds"
    assert (asserts if name == "index" else "deadlock") in run.stdout, run.stdout
