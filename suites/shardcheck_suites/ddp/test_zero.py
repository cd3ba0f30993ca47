import copy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from shardcheck import assert_matches
from shardcheck_suites.support.models import Stack
from shardcheck_suites.support.releases import known_bug
from shardcheck_suites.support.training import (
    assert_parameters_match,
    batches,
    host_backward,
    train,
)

pytestmark = pytest.mark.world(size=3)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
ZERO = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=0.1, momentum=0.9)


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


class Pair:
    """A model under DDP, and its copy on the host."""

    def __init__(self, world, **options):
        self.world, self.model = world, Stack()
        self.reference = copy.deepcopy(self.model).double()
        self.wrapper = DistributedDataParallel(self.model.to(world.device), **options)

    def backward(self):
        data = batches(self.world, self.model)
        for each in (self.model, self.reference):
            each.zero_grad()
        host_backward(self.reference, data)
        return loss_of(self.wrapper, data[self.world.rank].to(self.world.device)).backward()

    def step(self, *steppers):
        self.backward()
        for each in steppers:
            each.step()
        assert_parameters_match(self.model, self.reference)


@pytest.mark.parametrize("is_view", [pytest.param(False, marks=pytest.mark.smoke), True])
def test_it_steps_as_one_optimizer_does(world, is_view):
    def optimizer(parameters):
        zero = ZeroRedundancyOptimizer(
            parameters, torch.optim.AdamW, parameters_as_bucket_view=is_view, lr=0.01
        )
        return zero, torch.optim.lr_scheduler.ExponentialLR(zero, 0.5)

    train(
        world, Stack, lambda model, _: DistributedDataParallel(model), loss_of, optimizer=optimizer
    )


def test_each_parameter_has_its_state_on_one_rank_and_the_shares_are_even(world):
    pair = Pair(world)
    zero = ZERO(pair.model.parameters())
    pair.step(zero, SGD(pair.reference.parameters()))
    sizes = {n: p.numel() for n, p in pair.model.named_parameters() if p in zero.optim.state}
    ranks = world.exchange(sizes)
    assert sorted(name for own in ranks for name in own) == sorted(pair.model.state_dict())
    totals = [sum(own.values()) for own in ranks]
    assert max(totals) - min(totals) <= 15


@pytest.mark.parametrize("is_view", [False, True])
def test_a_group_can_be_added_later_with_settings_of_its_own(world, is_view):
    pair = Pair(world)
    zero = ZERO(
        [{"params": [*pair.model.stem.parameters()], "lr": 0.3}], parameters_as_bucket_view=is_view
    )
    host = SGD([{"params": pair.reference.stem.parameters(), "lr": 0.3}])
    pair.step(zero, host)
    for optimizer, model in ((zero, pair.model), (host, pair.reference)):
        optimizer.add_param_group({"params": list(model.blocks.parameters()), "momentum": 0.5})
    for _ in range(2):
        pair.step(zero, host)


@known_bug("zero-group-generator")
def test_a_groups_parameters_may_come_from_a_generator(world):
    pair = Pair(world)
    pair.step(ZERO([{"params": pair.model.parameters()}]), SGD(pair.reference.parameters()))


def test_a_closure_is_run_and_its_loss_returned(world):
    pair = Pair(world)
    assert ZERO(pair.model.parameters()).step(lambda: pair.backward() or 7) == 7
    SGD(pair.reference.parameters()).step()
    assert_parameters_match(pair.model, pair.reference)


@pytest.mark.parametrize("keeper", [0, 2])
def test_its_state_can_be_gathered_on_one_rank_and_loaded_on_all(world, keeper):
    pair = Pair(world)
    zero, host = ZERO(pair.model.parameters()), SGD(pair.reference.parameters())
    pair.step(zero, host)
    with pytest.raises(RuntimeError, match="has not been consolidated"):
        zero.state_dict()
    zero.consolidate_state_dict(to=keeper)
    world.backend.synchronize()  # The next test says why.
    wanted = copy.deepcopy(host.state_dict())
    if world.rank == keeper:
        state = zero.state_dict()["state"]
        assert list(state) == list(wanted["state"])
        for index, own in wanted["state"].items():
            assert_matches(state[index]["momentum_buffer"], own["momentum_buffer"])

    for own in wanted["state"].values():
        own["momentum_buffer"] = own["momentum_buffer"].float()
    (fresh := ZERO(pair.model.parameters(), lr=5.0)).load_state_dict(wanted)
    pair.step(fresh, host)


@known_bug("zero-state-in-flight")
@pytest.mark.world(size=1, needs="stream_order")
def test_the_gathered_state_has_reached_the_host(world):
    pair = Pair(world)
    zero, host = ZERO(pair.model.parameters()), SGD(pair.reference.parameters())
    pair.step(zero, host)
    zero.consolidate_state_dict()
    assert_matches(*(each.state_dict()["state"][0]["momentum_buffer"] for each in (zero, host)))


@pytest.mark.parametrize(
    "build",
    [ddp_zero_hook.hook_with_zero_step, ddp_zero_hook.hook_with_zero_step_interleaved],
    ids=["after", "interleaved"],
)
@pytest.mark.parametrize("shards_buckets", [False, True])
def test_it_can_step_during_backward(world, build, shards_buckets):
    if world.backend.collectives not in ("nccl", "hccl", "xccl"):
        pytest.skip("torch overlaps ZeRO with DDP only under a vendor's library")
    pair = Pair(world, bucket_cap_mb=2e-4)
    zero, host = (
        ZERO(pair.model.parameters(), overlap_with_ddp=True),
        SGD(pair.reference.parameters()),
    )
    pair.wrapper.register_comm_hook(None, build(allreduce_hook, pair.wrapper, zero, shards_buckets))
    for _ in range(2):  # These settle the buckets, and step nothing.
        pair.backward()
    for _ in range(2):
        pair.step(host)


def test_parameters_that_it_cannot_divide_are_refused(world):
    model = Stack().to(world.device)
    with pytest.raises(ValueError, match="empty parameter list"):
        ZERO([])
    with pytest.raises(TypeError, match="iterable of Tensors"):
        ZERO(model.stem.weight)
    model.stem.half()
    with pytest.raises(ValueError, match="same dense type"):
        ZERO(model.parameters())
