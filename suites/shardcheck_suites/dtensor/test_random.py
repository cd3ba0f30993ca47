"""Replicas draw the same numbers, and shards different ones."""

import pytest
import torch
from torch.distributed import tensor as dtensor
from torch.nn import functional

from shardcheck_suites.support.placements import named
from shardcheck_suites.support.releases import known_bug

pytestmark = pytest.mark.world(size=4)
DRAWS = {
    "rand": lambda **options: dtensor.rand(16, 64, **options),
    "randn": lambda **options: dtensor.randn(16, 64, **options),
    "uniform": lambda **options: dtensor.empty(16, 64, **options).uniform_(),
    "normal": lambda **options: dtensor.empty(16, 64, **options).normal_(),
    "like": lambda **options: torch.rand_like(dtensor.empty(16, 64, **options)),
    "dropout": lambda **options: functional.dropout(dtensor.ones(16, 64, **options)),
}
FACTORIES = ("rand", "randn")


def draw(name, mesh, layout):
    return DRAWS[name](device_mesh=mesh, placements=named(layout)).to_local().cpu()


@pytest.fixture
def mesh(world):
    return world.mesh(a=2, b=2)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.smoke] if n == "normal" else []) for n in DRAWS]
)
def test_replicas_draw_alike_and_never_the_same_twice(world, mesh, name, request):
    if world.device.type == "cpu" and name in FACTORIES:
        request.applymarker(known_bug("host-random-factory"))
    first, second = (world.exchange(draw(name, mesh, "S0,R")) for _ in range(2))
    assert first[0].equal(first[1]) and first[2].equal(first[3]) and second[0].equal(second[1])
    assert not any(a.equal(b) for a in first for b in second)


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, "S0,S1") for name in DRAWS), ("uniform", "S0,S0"), ("uniform", "S1,S0")],
)
def test_shards_draw_apart(world, mesh, name, layout, request):
    if world.device.type == "cpu":
        request.applymarker(
            known_bug("host-random-factory" if name in FACTORIES else "repeated-shards")
        )
    elif layout == "S0,S0":
        request.applymarker(known_bug("twice-split-draws"))
    parts = [part for _ in range(2) for part in world.exchange(draw(name, mesh, layout))]
    assert len({str(part.tolist()) for part in parts}) == 8
    if name != "dropout":  # Nor does one shard's run of numbers overlap another's.
        assert torch.cat([part.flatten() for part in parts]).unique().numel() > 2040


def test_a_seed_repeats_the_draws(world, mesh):
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        world.backend.seed(seed)
        runs.append(draw("normal", mesh, "S0,S1"))
    assert runs[0].equal(runs[1]) and not runs[0].equal(runs[2])


def test_uneven_shards_leave_the_generators_in_step(world, mesh, request):
    if world.device.type == "cpu":
        request.applymarker(known_bug("repeated-shards"))
    dtensor.empty(5, 3, device_mesh=mesh, placements=named("S0,S0")).uniform_()
    parts = world.exchange(draw("uniform", mesh, "R,R"))
    assert all(part.equal(parts[0]) for part in parts)
