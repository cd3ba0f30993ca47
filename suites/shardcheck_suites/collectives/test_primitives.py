import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardcheck import assert_matches
from shardcheck_suites.support import internals
from shardcheck_suites.support.releases import all_gather, premul_sum, reduce_scatter

pytestmark = pytest.mark.world(size=[2, 3])


def needing(value, capability, name):
    return pytest.param(value, marks=pytest.mark.world(needs=capability), id=name)


FLOATS = [
    pytest.param(torch.float32, id="float32", marks=pytest.mark.smoke),
    needing(torch.bfloat16, "bf16", "bfloat16"),
    needing(torch.float16, "fp16", "float16"),
    needing(torch.float64, "float64", "float64"),
]
OPS = ["sum", needing("avg", "reduce_avg", "avg"), needing("premul", "reduce_premul_sum", "premul")]


def contributions(world, length, dtype=torch.float32):
    """A row for each rank, using all of the dtype's precision."""
    if dtype.is_floating_point:
        return torch.randn(world.size, length, dtype=torch.float64).to(dtype)
    return torch.randint(torch.iinfo(dtype).max, (world.size, length), dtype=dtype)


def reduction(name, rows):
    """The op, and what it should make of the rows."""
    rows = rows.double()
    if name == "premul":
        return premul_sum(0.25), rows.sum(0) / 4
    results = {"sum": rows.sum(0), "avg": rows.mean(0), "max": rows.amax(0), "min": rows.amin(0)}
    return getattr(ReduceOp, name.upper()), results[name]


@pytest.mark.parametrize(
    "dtype", [*FLOATS, pytest.param(torch.uint8, id="uint8"), pytest.param(torch.int64, id="int64")]
)
@pytest.mark.parametrize("in_place", [False, True], ids=["apart", "in_place"])
def test_all_gather_joins_the_parts_in_rank_order(world, dtype, in_place):
    rows = contributions(world, 7, dtype)
    output = torch.zeros(rows.numel(), dtype=dtype, device=world.device)
    part = rows[world.rank].to(world.device)
    if in_place:  # As FSDP2 does: the part is a view of the output.
        part = output.view(rows.shape)[world.rank].copy_(part)

    all_gather(output, part)

    assert torch.equal(output.cpu(), rows.flatten())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OPS)
def test_reduce_scatter_gives_each_rank_its_slice(world, name, dtype):
    rows = contributions(world, 5 * world.size, dtype)
    op, expected = reduction(name, rows)
    whole = rows[world.rank].to(world.device, copy=True)
    output = torch.zeros(5, dtype=dtype, device=world.device)

    reduce_scatter(output, whole, op=op)

    assert_matches(output, expected.view(-1, 5)[world.rank])
    assert torch.equal(whole.cpu(), rows[world.rank])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*OPS, "max", "min"])
def test_all_reduce_gives_every_rank_the_result(world, name, dtype):
    rows = contributions(world, 11, dtype)
    op, expected = reduction(name, rows)
    tensor = rows[world.rank].to(world.device, copy=True)

    dist.all_reduce(tensor, op=op)

    assert_matches(tensor, expected)


@pytest.mark.parametrize("dtype", [*FLOATS, pytest.param(torch.int64, id="int64")])
def test_broadcast_copies_the_last_rank(world, dtype):
    rows = contributions(world, 9, dtype)
    tensor = rows[world.rank].to(world.device, copy=True)

    dist.broadcast(tensor, src=world.size - 1)

    assert torch.equal(tensor.cpu(), rows[-1])


def test_scatter_hands_out_the_parts(world):
    rows = contributions(world, 4)
    part = torch.zeros(4, device=world.device)

    dist.scatter(part, list(rows.to(world.device)) if world.rank == 0 else None, src=0)

    assert torch.equal(part.cpu(), rows[world.rank])


def test_asynchronous_collectives_may_be_waited_for_in_any_order(world):
    rows = contributions(world, 6)
    summed, part = (rows[world.rank].to(world.device, copy=True) for _ in range(2))
    gathered = torch.zeros(rows.numel(), device=world.device)

    works = [dist.all_reduce(summed, async_op=True), all_gather(gathered, part, async_op=True)]
    for work in reversed(works):
        work.wait()

    assert_matches(summed, rows.double().sum(0))
    assert torch.equal(gathered.cpu(), rows.flatten())


def test_a_large_message_arrives_whole(world):
    rows = contributions(world, world.size * 100_003)
    part = torch.zeros(100_003, device=world.device)
    whole = torch.zeros(rows.shape[1], device=world.device)

    reduce_scatter(part, rows[world.rank].to(world.device))
    all_gather(whole, part)

    assert_matches(whole, rows.double().sum(0))


def test_no_rank_leaves_a_barrier_before_all_have_entered(world):
    store = internals.default_store()
    store.add("entered", 1)

    dist.barrier()

    assert store.add("entered", 0) == world.size


@pytest.mark.world(size=4)
@pytest.mark.parametrize("dimension", ["replicate", "shard"])
def test_a_subgroup_reduces_its_own_ranks_only(world, dimension):
    rows = contributions(world, 3)
    tensor = rows[world.rank].to(world.device, copy=True)
    partner = world.rank ^ (2 if dimension == "replicate" else 1)

    dist.all_reduce(tensor, group=world.mesh(replicate=2, shard=2).get_group(dimension))

    assert_matches(tensor, rows[[world.rank, partner]].double().sum(0))


@pytest.mark.world(needs="coalesced_gather")
def test_functional_collectives_redistribute_a_dtensor(world):
    rows = contributions(world, 7)
    partial = DTensor.from_local(rows[world.rank].to(world.device), world.mesh(), [Partial()])

    scattered = partial.redistribute(placements=[Shard(0)])

    for tensor in (
        scattered,
        scattered.full_tensor(),
        partial.redistribute(placements=[Replicate()]),
    ):
        assert_matches(tensor, rows.double().sum(0))
