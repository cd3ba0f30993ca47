"""Ranks with unequal numbers of batches."""

import copy

import pytest
import torch
from torch.distributed.algorithms import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from shardcheck import assert_matches
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.training import assert_parameters_match

pytestmark = pytest.mark.world(size=3)
COUNTS = [1, 4, 2]


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def trained_on_the_host(model, data, divides_by_all):
    reference = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(max(COUNTS)):
        batches = [own[step].double() for own in data if step < len(own)]
        optimizer.zero_grad()
        total = sum(loss_of(reference, batch) for batch in batches)
        (total / (len(data) if divides_by_all else len(batches))).backward()
        optimizer.step()
    return reference


def train(world, wrapper, optimizer, data):
    for batch in data[world.rank]:
        optimizer.zero_grad()
        loss_of(wrapper, batch.to(world.device)).backward()
        optimizer.step()


@pytest.mark.parametrize("divides_by_all", [pytest.param(True, marks=pytest.mark.smoke), False])
@pytest.mark.parametrize("searches", [False, True], ids=["plain", "searching"])
def test_all_ranks_end_with_the_last_ones_model(world, divides_by_all, searches):
    model, data = MLP(buffer=True), [torch.randn(n, 4, 5) for n in COUNTS]
    reference = trained_on_the_host(model, data, divides_by_all)
    wrapper = DistributedDataParallel(
        model.to(world.device), find_unused_parameters=searches, bucket_cap_mb=1e-4
    )
    with wrapper.join(divide_by_initial_world_size=divides_by_all):
        train(world, wrapper, torch.optim.SGD(model.parameters(), lr=0.1), data)
    assert_parameters_match(model, reference)


def test_a_joined_rank_follows_the_others_through_accumulation(world):
    model, data = MLP(), [torch.randn(n, 4, 5) for n in COUNTS]
    reference = trained_on_the_host(model, data, divides_by_all=True)
    wrapper = DistributedDataParallel(model.to(world.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with wrapper.join():
        for batch in data[world.rank].to(world.device):
            optimizer.zero_grad()
            with wrapper.no_sync():
                (loss_of(wrapper, batch[:2]) / 2).backward()
            (loss_of(wrapper, batch[2:]) / 2).backward()
            optimizer.step()
    assert_parameters_match(model, reference)


def test_buffers_come_from_a_rank_that_is_still_training(world):
    model = MLP(buffer=True).to(world.device)
    wrapper = DistributedDataParallel(model)
    with Join([wrapper]):
        for _ in range(COUNTS[world.rank]):
            loss_of(wrapper, torch.ones(2, 5, device=world.device)).backward()
            model.shift.fill_(world.rank)
    assert_matches(model.shift, torch.ones(5), exact=True)


def test_a_joined_rank_keeps_stepping_its_share_with_its_last_gradient(world):
    model, data = MLP(), [torch.randn(n, 4, 5) for n in COUNTS]
    reference, wrapper = copy.deepcopy(model), DistributedDataParallel(model.to(world.device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([wrapper, optimizer]):
        train(world, wrapper, optimizer, data)

    own = set(optimizer.optim.param_groups[0]["params"])
    shares = world.exchange([name for name, p in model.named_parameters() if p in own])
    for step in range(max(COUNTS)):
        total = sum(loss_of(reference, each[step]) for each in data if step < len(each)) / 3
        live = [
            n for count, names in zip(COUNTS, shares, strict=True) if step < count for n in names
        ]
        parameters = [reference.get_parameter(name) for name in live]
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(total, parameters), strict=True
        ):
            parameter.grad = gradient
        torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_parameters_match(model, reference)


def test_every_rank_can_be_told_when_the_first_runs_out(world):
    wrapper, steps = DistributedDataParallel(MLP().to(world.device)), 0
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        wrapper.join(throw_on_early_termination=True),
    ):
        for _ in range(COUNTS[world.rank]):
            loss_of(wrapper, torch.ones(2, 5, device=world.device)).backward()
            steps += 1
    assert steps == min(COUNTS)
