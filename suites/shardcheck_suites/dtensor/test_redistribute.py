"""Every redistribution, with its gradient, on even, uneven and empty shards."""

from itertools import product

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.placements import assert_is, named, placed
from shardcheck_suites.support.releases import known_bug, since

pytestmark = pytest.mark.world(needs="coalesced_gather")
SETTLED = ("R", "S0", "S1")
SHAPES = {"even": (6, 12), "uneven": (7, 5), "empty": (2, 4)}


def check(world, mesh, shape, source, target, is_differentiable=True, **options):
    __tracebackhide__ = True
    whole, gradient = torch.randn(shape), torch.randn(shape)
    before = placed(whole, mesh, named(source)).requires_grad_(is_differentiable)
    kept = before.detach().to_local().clone()

    after = before.redistribute(placements=named(target), **options)

    what = f"{source} to {target} of {shape}"
    assert (list(after.placements), after.shape) == (named(target), whole.shape), what
    assert_is(world, after, whole, what)
    assert_matches(before.detach().to_local(), kept, f"the source of {what}", exact=True)
    if is_differentiable:
        after.backward(placed(gradient, mesh, named(target.replace("P", "R"))))
        assert_is(world, before.grad, gradient, f"the gradient of {what}")
        assert list(before.grad.placements) == named(source.replace("P", "R")), what


@pytest.mark.world(size=3)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("target", SETTLED)
@pytest.mark.parametrize("source", [*SETTLED, pytest.param("P", marks=pytest.mark.smoke)])
def test_on_one_dimension(world, source, target, shape):
    check(world, world.mesh(), SHAPES[shape], source, target)


@pytest.mark.world(size=3)
@pytest.mark.parametrize(
    "source", [pytest.param("Pavg", marks=pytest.mark.world(needs="reduce_avg")), "Pmax", "Pmin"]
)
def test_each_reduction_is_its_own(world, source):
    mesh = world.mesh()
    for target, shape in product(SETTLED, SHAPES.values()):
        check(world, mesh, shape, source, target, is_differentiable=False)


@pytest.mark.world(size=4)
@pytest.mark.parametrize("source", list(map(",".join, product([*SETTLED, "P"], repeat=2))))
def test_on_two_dimensions(world, source):
    mesh = world.mesh(a=2, b=2)
    for target in map(",".join, product(SETTLED, repeat=2)):
        for shape in ((4, 8), (5, 3)):
            check(world, mesh, shape, source, target)


@since("2.10", "redistribution that leaves a sum pending")
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("source", "target"), [("P,P", "P,R"), ("P,P", "S0,P"), ("P,S0", "P,S1"), ("S1,P", "R,P")]
)
def test_a_sum_can_stay_pending_on_another_dimension(world, source, target):
    check(world, world.mesh(a=2, b=2), (5, 3), source, target)


@pytest.mark.world(size=8)
@pytest.mark.parametrize("source", ["S0,S0,S0", "S0,S1,P", "P,S0,S0", "R,S1,S1"])
def test_on_three_dimensions(world, source):
    mesh = world.mesh(a=2, b=2, c=2)
    for target in ("R,R,R", "S1,S0,S0", "S0,R,S0", "R,S0,S1"):
        check(world, mesh, (9, 5), source, target)


@pytest.mark.world(size=2)
def test_on_a_dimension_of_one_rank(world):
    mesh = world.mesh(a=1, b=2)
    for source, target in product(("S0,S1", "P,R", "R,S0"), ("S1,S1", "R,R")):
        check(world, mesh, (5, 3), source, target)


@pytest.mark.parametrize(("source", "target"), [("S0", "R"), ("P", "R"), ("P", "S1"), ("S0", "S1")])
def test_asynchronously(world, source, target):
    check(world, world.mesh(), (5, 3), source, target, async_op=True)


@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        ("S0,R", "R,R", ["all_gather"]),
        ("R,R", "S0,S1", []),
        ("S0,S1", "S0,S1", []),
        ("S0,P", "S0,R", ["all_reduce"]),
        ("P,R", "S1,R", ["reduce_scatter"]),
        ("S0,S1", "S0,R", ["all_gather"]),
        ("S0,S0", "S0,R", ["all_gather"]),
    ],
    ids=str,
)
def test_it_takes_only_the_collective_that_it_needs(world, source, target, ops):
    before = placed(torch.randn(4, 8), world.mesh(a=2, b=2), named(source))
    with record_collectives() as trace:
        before.redistribute(placements=named(target))
    assert [(call.op, len(call.members)) for call in trace] == [(op, 2) for op in ops]


@pytest.mark.world(size=4)
@pytest.mark.parametrize(("source", "target"), [("S0,S0", "R,R"), ("P,P", "R,R"), ("P,P", "S0,S0")])
def test_on_a_mesh_that_has_been_flattened(world, source, target):
    flat = internals.flatten(mesh := world.mesh(a=2, b=2))
    assert (flat.mesh.tolist(), flat.get_local_rank()) == ([0, 1, 2, 3], world.rank)
    check(world, mesh, (8, 3), source, target)


@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("source", "target"),
    [("P,P", "S0,S0"), pytest.param("S0,S0", "R,R", marks=known_bug("flattened-uneven-gather"))],
)
def test_uneven_shards_on_a_mesh_that_has_been_flattened(world, source, target):
    internals.flatten(mesh := world.mesh(a=2, b=2))
    check(world, mesh, (5, 3), source, target, is_differentiable=False)


@since("2.11", "merged collectives")
@pytest.mark.world(size=4)
@pytest.mark.parametrize(("source", "target"), [("S0,S0", "R,R"), ("P,P", "R,R"), ("P,P", "S0,S0")])
def test_a_flattened_mesh_needs_only_one_collective(world, source, target):
    internals.flatten(mesh := world.mesh(a=2, b=2))
    with record_collectives() as trace:
        placed(torch.randn(8, 3), mesh, named(source)).redistribute(placements=named(target))
    assert [len(call.members) for call in trace] == [4]


@pytest.mark.world(min_size=2, needs="bf16")
def test_a_gradient_that_travels_in_half_precision_arrives_in_full(world):
    before = placed(torch.randn(4, 3), world.mesh(), named("S0")).requires_grad_()
    with record_collectives() as trace:
        after = before.redistribute(placements=named("R"), backward_dtype=torch.bfloat16)
        after.to_local(grad_placements=named("P")).sum().backward()
    assert [call.dtype for call in trace] == ["float32", "bfloat16"]
    assert (before.grad.dtype, before.grad.to_local().dtype) == (torch.float32, torch.float32)


@pytest.mark.world(min_size=2, needs="bf16")
def test_each_direction_can_communicate_in_another_dtype(world):
    mesh, whole = world.mesh(), torch.randn(4, 3)
    before = placed(whole, mesh, named("S0")).requires_grad_()
    with record_collectives() as trace:
        after = before.redistribute(
            placements=named("R"), forward_dtype=torch.bfloat16, backward_dtype=torch.float32
        )
        after.to_local(grad_placements=named("P")).sum().backward()
    assert [call.dtype for call in trace] == ["bfloat16", "float32"]
    assert (after.dtype, before.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_matches(after, whole.bfloat16(), exact=True)
    assert_is(world, before.grad, torch.full((4, 3), 2.0))


def test_a_negative_dimension_counts_from_the_end(world):
    whole = torch.randn(2, 3, 5)
    after = placed(whole, world.mesh(), [Shard(0)]).redistribute(placements=[Shard(-1)])
    assert after.placements == (Shard(2),)
    assert_matches(after, whole, exact=True)


@pytest.mark.world(min_size=2)
def test_a_scalar_and_a_complex_tensor(world):
    mesh = world.mesh()
    for whole in (torch.randn(()), torch.randn(3, 2, dtype=torch.complex64)):
        local = (whole * (world.rank + 1) / 3).to(world.device)
        after = DTensor.from_local(local, mesh, [Partial()]).redistribute(placements=[Replicate()])
        assert_matches(after, whole)


@pytest.mark.world(min_size=2)
def test_what_has_no_meaning_is_refused(world):
    tensor = placed(torch.randn(4, 4), world.mesh(), named("S0"))
    with pytest.raises(RuntimeError, match="placements is needed"):
        tensor.redistribute()
    with pytest.raises(NotImplementedError, match="Cross device mesh"):
        tensor.redistribute(world.mesh(a=1, b=2), named("R,R"))
