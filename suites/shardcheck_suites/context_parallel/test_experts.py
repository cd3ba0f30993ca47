"""Expert parallelism: tokens travel to their experts' ranks through `all_to_all`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from shardcheck import assert_matches
from shardcheck_suites.support import internals
from shardcheck_suites.support.decoder import Mixture
from shardcheck_suites.support.layouts import Layout, check_layouts
from shardcheck_suites.support.training import train

COUNTS = {
    "even": [[2, 2, 2]] * 3,
    "uneven": [[1, 0, 3], [2, 4, 1], [0, 2, 5]],
    "one_gets_none": [[1, 0, 3], [2, 0, 1], [4, 0, 2]],
    "one_sends_none": [[1, 2, 3], [0, 0, 0], [4, 1, 2]],
}
"""Rows from each rank to each."""


@pytest.mark.world(size=3)
@pytest.mark.parametrize("counts", COUNTS)
def test_rows_arrive_in_order_and_their_gradients_go_back(world, counts):
    table = COUNTS[counts]
    rows = [torch.randn(sum(sent), 2, requires_grad=True) for sent in table]
    runs = [own.split(sent) for own, sent in zip(rows, table, strict=True)]
    arrived = [torch.cat(column) for column in zip(*runs, strict=True)]
    sum((each * (rank + 1)).sin().sum() for rank, each in enumerate(arrived)).backward()
    own = rows[world.rank].detach().to(world.device).requires_grad_()
    received = [sent[world.rank] for sent in table]

    output = internals.all_to_all_with_gradient(own, received, table[world.rank], world.group)
    (output * (world.rank + 1)).sin().sum().backward()

    assert_matches(output + 0, arrived[world.rank], exact=True)
    assert_matches(own.grad, rows[world.rank].grad)


@pytest.mark.world(size=3)
def test_an_exchange_can_overlap_other_work(world):
    table = torch.arange(18).view(3, 3, 2)
    output = torch.empty(3, 2, dtype=torch.long, device=world.device)
    work = dist.all_to_all_single(output, table[world.rank].to(world.device), async_op=True)
    work.wait()
    assert_matches(output, table[:, world.rank], exact=True)


@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize("top", [pytest.param(2, marks=pytest.mark.smoke), 1])
@pytest.mark.parametrize("is_skewed", [False, True], ids=["spread", "skewed"])
def test_routed_experts_get_the_mean_gradient(world, top, is_skewed):
    def model():
        built = Mixture(5, 4, top)
        built.router.requires_grad_(False).bias[:2] += 9 * is_skewed  # The last ranks get no token.
        built.example = lambda: torch.randn(6, 5)
        return built

    def shard(model, mesh):
        model.experts.weight = nn.Parameter(
            distribute_tensor(model.experts.weight, mesh, [Shard(0)])
        )

    train(world, model, shard, lambda model, x: (model(x) - 1).square().mean())


@pytest.mark.world(size=4)
@pytest.mark.parametrize("recomputes", [False, True])
def test_experts_are_sharded_again_by_fsdp2(world, recomputes):
    check_layouts(world, Layout(shard=2, ep=2), recomputes=recomputes)
