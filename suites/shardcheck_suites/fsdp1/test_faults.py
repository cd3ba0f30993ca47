"""Overridden `__setattr__`, and padding, in the flat-parameter FSDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)

from shardcheck import assert_gradients_match, assert_matches
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.releases import known_bug
from shardcheck_suites.support.training import (
    assert_parameters_match,
    host_backward,
    with_reference,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
VIEWS = pytest.mark.parametrize(
    "original", [True, False], ids=["original_parameters", "flat_parameter"]
)


def wrap(world, model, original, **options):
    return FullyShardedDataParallel(
        model.to(world.device), device_id=world.device, use_orig_params=original, **options
    )


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


class Watching(nn.Linear):
    def __setattr__(self, name, value):
        if name == "weight":
            vars(self).setdefault("kinds", set()).add(type(value))
        super().__setattr__(name, value)


@VIEWS
@pytest.mark.parametrize("setting", [None, "0", "1"], ids=["default", "off", "on"])
def test_unsafe_setattr_bypasses_an_override_and_changes_no_number(
    world, original, setting, monkeypatch
):
    monkeypatch.delenv("FSDP_USE_UNSAFE_SETATTR", raising=False)
    if setting:
        monkeypatch.setenv("FSDP_USE_UNSAFE_SETATTR", setting)
    model = MLP()
    model.up = Watching(5, 7)
    _, batch, reference = with_reference(world, model)
    wrapped = wrap(world, model, original)
    model.up.kinds.clear()

    loss_of(wrapped, batch).backward()
    for each in (wrapped, reference):
        torch.optim.SGD(each.parameters(), lr=0.1).step()

    with FullyShardedDataParallel.summon_full_params(wrapped):
        assert_parameters_match(model, reference)
    assert model.up.kinds == (set() if setting == "1" else {torch.Tensor, nn.Parameter})


@pytest.mark.world(size=[3, 4])
@VIEWS
def test_padding_shows_in_no_parameter_or_norm(world, original):
    model, batch, reference = with_reference(world, MLP(5, 7, 2))  # 58 elements.
    wrapped = wrap(world, model, original)
    loss_of(wrapped, batch).backward()

    norm = wrapped.clip_grad_norm_(0.01, norm_type=1)

    assert_matches(norm, torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01, norm_type=1))
    with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=original):
        assert_parameters_match(model, reference, exact=True)
        if original:
            assert_gradients_match(model, reference)


def test_optimizer_state_offloaded_to_the_host_keeps_each_tensor(world, request):
    if not world.backend.has("device_memory"):
        request.applymarker(known_bug("fsdp1-aliased-state"))
    model, batch, reference = with_reference(world, MLP())
    wrapped = wrap(world, model, original=True)
    loss_of(wrapped, batch).backward()
    (optimizer := torch.optim.Adam(wrapped.parameters())).step()

    with FullyShardedDataParallel.state_dict_type(
        wrapped, StateDictType.FULL_STATE_DICT, None, FullOptimStateDictConfig(offload_to_cpu=True)
    ):
        state = FullyShardedDataParallel.optim_state_dict(wrapped, optimizer)["state"]

    assert_matches(state["up.weight"]["exp_avg"], reference.up.weight.grad / 10)


@pytest.mark.world(size=4)
@VIEWS
@pytest.mark.parametrize("saving", [3, 4])
def test_full_state_has_no_padding_and_loads_at_another_size(world, original, saving):
    def full_state(wrapped, optimizer, group):
        with FullyShardedDataParallel.state_dict_type(
            wrapped,
            StateDictType.FULL_STATE_DICT,
            FullStateDictConfig(),
            FullOptimStateDictConfig(offload_to_cpu=False),
        ):
            state = FullyShardedDataParallel.optim_state_dict(wrapped, optimizer, group=group)
            return wrapped.state_dict(), state

    def check(weights, state):
        for name, parameter in reference.named_parameters():
            assert_matches(weights[name], parameter, name)
            assert_matches(
                state["state"][name]["exp_avg"], host_optimizer.state[parameter]["exp_avg"], name
            )

    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-2)

    model, _, reference = with_reference(world, MLP(5, 7, 2))
    data = [model.example() for _ in range(saving)]
    reference.zero_grad()
    host_backward(reference, data)
    (host_optimizer := adam(reference)).step()
    savers, loaders = dist.new_group(list(range(saving))), dist.new_group([0, 1])
    if world.rank >= saving:
        return
    wrapped = wrap(world, model, original, process_group=savers)
    loss_of(wrapped, data[world.rank].to(world.device)).backward()
    (optimizer := adam(wrapped)).step()

    weights, state = full_state(wrapped, optimizer, savers)

    check(weights, state)
    if world.rank < 2:
        other = wrap(world, MLP(5, 7, 2), original, process_group=loaders)
        other.load_state_dict(weights)
        optimizer = adam(other)
        optimizer.load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(
                other, optimizer, state, group=loaders
            )
        )
        check(*full_state(other, optimizer, loaders))
