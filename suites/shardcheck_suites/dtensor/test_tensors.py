"""Making DTensors, reading them, and computing with them."""

import copy
from itertools import product

import pytest
import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.experimental import implicit_replication, local_map
from torch.nn import functional

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support.placements import PLACEMENTS, assert_is, named, placed
from shardcheck_suites.support.releases import known_bug, since

pytestmark = pytest.mark.world(size=4, needs="coalesced_gather")
LAYOUTS = ["R,R", "S0,R", pytest.param("S0,S1", marks=pytest.mark.smoke), "S1,S1", "R,S0"]


@pytest.fixture
def mesh(world):
    return world.mesh(a=2, b=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("source", [0, 1, None])
def test_a_tensor_is_distributed_from_the_source_rank(world, mesh, layout, source):
    for shape in ((4, 8), (5, 3), (1, 1)):
        wholes = torch.randn(4, *shape)
        with record_collectives() as trace:
            tensor = distribute_tensor(
                wholes[world.rank].to(world.device, copy=True),
                mesh,
                named(layout),
                src_data_rank=source,
            )
        assert_matches(tensor, wholes[world.rank if source is None else 3 * source], exact=True)
        assert bool(trace) == (source is not None)
        assert (tensor.shape, tensor.stride(), tensor.requires_grad) == (
            shape,
            wholes[0].stride(),
            False,
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_factories_make_only_this_ranks_part(mesh, layout):
    options = {"device_mesh": mesh, "placements": named(layout)}
    assert_matches(dtensor.ones(5, 3, **options), torch.ones(5, 3), exact=True)
    assert_matches(dtensor.zeros((1, 3), **options), torch.zeros(1, 3), exact=True)
    sevens = dtensor.full((5, 3), 7, dtype=torch.int32, **options)
    assert_matches(sevens, torch.full((5, 3), 7), exact=True)
    empty = dtensor.empty([5, 3], requires_grad=True, **options)
    assert (sevens.dtype, sevens.requires_grad, empty.requires_grad) == (torch.int32, False, True)
    assert (empty.to_local().shape, empty.stride()) == (sevens.to_local().shape, (3, 1))


def test_local_parts_make_a_whole_and_get_its_gradient(world, mesh):
    whole, gradient = torch.randn(4, 6), torch.randn(4, 6)
    local = placed(whole, mesh, named("S0,S1")).to_local().requires_grad_()
    tensor = DTensor.from_local(local, mesh, [Shard(0), Shard(-1)])
    assert (tensor.shape, tensor.stride(), tensor.placements) == (
        (4, 6),
        (6, 1),
        (Shard(0), Shard(1)),
    )
    tensor.backward(placed(gradient, mesh, named("P,R")))
    assert_matches(local.grad, placed(gradient, mesh, named("S0,S1")).to_local())


def test_a_checked_replica_comes_from_the_first_rank(world, mesh):
    local = (torch.arange(4.0, device=world.device) + world.rank)[::2]
    tensor = DTensor.from_local(local, mesh, named("S0,R"), run_check=True)
    assert_matches(tensor, torch.tensor([0.0, 2, 2, 4]), exact=True)


@pytest.mark.parametrize("method", ["to_local", "full_tensor"])
@pytest.mark.parametrize(("layout", "factor"), [(None, 1), ("P,R", 2), ("P,P", 4)])
def test_the_gradient_of_a_plain_tensor_is_laid_out_as_declared(
    world, mesh, method, layout, factor
):
    source = named("R,R" if method == "to_local" else "S0,S1")
    tensor = placed(whole := torch.randn(5, 3), mesh, source).requires_grad_()
    plain = getattr(tensor, method)(grad_placements=layout and named(layout))
    assert type(plain) is torch.Tensor
    assert_matches(plain, whole, exact=True)
    plain.square().sum().backward()
    assert_is(world, tensor.grad, 2 * whole * factor)


OPS = {
    "pointwise": lambda x, y: x * y.tanh() + x,
    "broadcast": lambda x, y: x - y.sum(0, keepdim=True),
    "product": lambda x, y: x @ y.T,
    "inner_product": lambda x, y: x.T @ y,
    "softmax": lambda x, y: x.softmax(1) * y,
    "norm": lambda x, y: x.square().sum().sqrt() * y,
    "layer_norm": lambda x, y: functional.layer_norm(x, (6,)) * y,
    "join": lambda x, y: torch.cat([x, y])[1:6],
    "transpose": lambda x, y: torch.stack([x, y]).permute(2, 0, 1).sum(1),
}


@pytest.mark.parametrize("name", OPS)
def test_an_operator_and_its_gradient_match_the_hosts(world, name):
    mesh = world.mesh()
    for layouts in [*product(("S0", "S1"), repeat=2), ("P", "S0"), ("R", "P")]:
        wholes = [torch.randn(5, 6).requires_grad_() for _ in layouts]
        ours = [
            placed(w.detach(), mesh, named(n)).requires_grad_()
            for w, n in zip(wholes, layouts, strict=True)
        ]
        result, expected = OPS[name](*ours), OPS[name](*wholes)
        assert_matches(result.full_tensor(), expected, f"{name} of {layouts}")
        for each in (result.full_tensor(), expected):
            each.sin().sum().backward()
        for tensor, whole in zip(ours, wholes, strict=True):
            assert_is(world, tensor.grad, whole.grad, f"a gradient of {name} of {layouts}")


@pytest.mark.parametrize(
    "layout", ["S0", "S1", pytest.param("P", marks=known_bug("norm-of-a-sum", RuntimeError))]
)
def test_a_norm_and_its_gradient(world, layout):
    tensor = placed(whole := torch.randn(5, 6), world.mesh(), named(layout)).requires_grad_()
    (norm := torch.linalg.vector_norm(tensor).full_tensor()).backward()
    assert_matches(norm, whole.norm())
    assert_is(world, tensor.grad, whole / whole.norm())


def test_a_module_is_partitioned_and_the_rest_replicated(world):
    mesh, models = (
        world.mesh(),
        [nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).eval() for _ in range(4)],
    )
    model = copy.deepcopy(models[world.rank]).to(world.device)

    def partition(name, module, mesh):
        if name == "0":
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))

    distribute_module(model, mesh, partition)
    for name, tensor in model.state_dict().items():
        assert tensor.placements == (Shard(0) if name == "0.weight" else Replicate(),)
        assert_matches(tensor, models[0].state_dict()[name], name, exact=True)


def test_a_modules_inputs_and_outputs_can_be_converted(world):
    model, x = nn.Linear(3, 5), torch.randn(2, 3)
    expected = model(x)
    distribute_module(
        model.to(world.device),
        world.mesh(),
        input_fn=lambda module, inputs, mesh: DTensor.from_local(inputs[0], mesh),
        output_fn=lambda module, output, mesh: output.to_local() * 2,
    )
    assert_matches(model(x.to(world.device)), 2 * expected)


def test_a_function_of_local_parts_can_be_mapped(world):
    mesh, x, y = world.mesh(), torch.randn(3, 8), torch.randn(8, 2)
    options = {"out_placements": [Partial()], "in_placements": ([Shard(1)], [Shard(0)])}
    arguments = placed(x, mesh, named("S1")), placed(y, mesh, named("R"))
    with pytest.raises(ValueError, match="mismatched placements"):
        local_map(torch.mm, **options)(*arguments)
    assert_is(world, local_map(torch.mm, **options, redistribute_inputs=True)(*arguments), x @ y)


@known_bug("in-place-on-one-row", RuntimeError)
def test_a_tensor_with_fewer_rows_than_ranks_is_updated_in_place(world):
    mesh, (first, second) = world.mesh(), torch.randn(2, 1, 4)
    tensor = placed(first, mesh, named("S0")).lerp_(placed(second, mesh, named("R")), 0.1)
    assert_matches(tensor, first.lerp(second, 0.1))


def test_a_plain_tensor_mixes_in_only_where_that_is_allowed(world):
    tensor, row = placed(whole := torch.randn(5, 3), world.mesh(), named("S0")), torch.randn(3)
    with implicit_replication():
        assert_matches(tensor + row.to(world.device), whole + row)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        tensor + row.to(world.device)


@since("2.9", "is_partial(reduce_op)")
def test_placements_are_told_apart(world):
    for (one, a), (other, b) in product(PLACEMENTS.items(), repeat=2):
        assert (a == copy.copy(b)) == (one == other) == (b in {a})
    kinds = [
        (p.is_replicate(), p.is_shard(), p.is_shard(1), p.is_partial(), p.is_partial("max"))
        for p in named("R,S0,S1,P,Pmax")
    ]
    assert [sum(map(bool, kind)) for kind in kinds] == [1, 1, 2, 1, 2]


def test_misuse_is_refused(world, mesh):
    x = torch.ones(4, 4, device=world.device)
    whole = placed(x.cpu(), mesh, named("R,R"))
    assert distribute_tensor(whole, mesh, named("R,R")) is whole
    for misuse, error in [
        (lambda: distribute_tensor(x, mesh, named("S0")), ValueError),
        (
            lambda: distribute_tensor(x.clone().requires_grad_() * 2, mesh, named("R,R")),
            RuntimeError,
        ),
        (lambda: distribute_tensor(whole, mesh, named("S0,R")), ValueError),
        (lambda: distribute_tensor(whole, world.mesh(c=2, d=2), named("R,R")), ValueError),
        (lambda: DTensor.from_local(x, mesh, named("R,R"), shape=x.shape), RuntimeError),
    ]:
        with pytest.raises(error):
            misuse()
