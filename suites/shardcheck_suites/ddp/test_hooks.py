"""Every built-in communication hook. A lossy one is compared with its own arithmetic."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    DDPCommHookType,
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
    register_ddp_comm_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support.models import Stack
from shardcheck_suites.support.releases import known_bug
from shardcheck_suites.support.training import train


class Given(nn.Module):
    """Its gradients are its arguments."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, gradients):
        return sum((w * g.to(w.device)).sum() for w, g in zip(self.weights, gradients, strict=True))


def hooked(world, shapes, state, hook):
    """A function from every rank's gradients to what this rank's become, and the collectives."""
    model = DistributedDataParallel(Given(shapes).to(world.device))
    model.register_comm_hook(state, hook)

    def reduce(*gradients):
        model.zero_grad()
        with record_collectives() as trace:
            model([each[world.rank] for each in gradients]).backward()
        return [parameter.grad.cpu().clone() for parameter in model.parameters()], trace

    return reduce


def needs_a_vendors_library(world):
    if world.backend.collectives not in ("nccl", "xccl"):
        pytest.skip("torch registers its bfloat16 hooks only under NCCL or XCCL")


HOOKS = {
    "allreduce": (default_hooks.allreduce_hook, "float32"),
    "fp16": (default_hooks.fp16_compress_hook, "float16"),
    "fp16_wrapper": (default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook), "float16"),
    "bf16": (default_hooks.bf16_compress_hook, "bfloat16"),
    "bf16_wrapper": (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), "bfloat16"),
}


@pytest.mark.world(size=3, needs="fp16")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.smoke] if n == "fp16" else []) for n in HOOKS]
)
def test_an_averaging_hook_trains_in_its_dtype(world, name):
    hook, dtype = HOOKS[name]
    if dtype == "bfloat16":
        needs_a_vendors_library(world)

    def shard(model, mesh):
        (wrapper := DistributedDataParallel(model, bucket_cap_mb=2e-4)).register_comm_hook(
            None, hook
        )
        return wrapper

    trace = train(world, Stack, shard, lambda model, x: model(x).square().mean()).traces[-1]
    assert {call.dtype for call in trace.of("all_reduce")} == {dtype}


def test_the_hook_that_does_nothing_leaves_each_rank_its_own(world):
    own = torch.randn(2, 3)
    [got], trace = hooked(world, [(3,)], None, debugging_hooks.noop_hook)(own)
    assert (got.tolist(), trace) == (own[world.rank].tolist(), [])


@pytest.mark.world(min_size=2)
def test_a_hook_can_be_registered_by_name_and_only_once(world):
    model = DistributedDataParallel(Given([(3,)]).to(world.device))
    register_ddp_comm_hook(DDPCommHookType.ALLREDUCE, model, world.group)
    model([(own := torch.randn(2, 3))[world.rank]]).backward()
    assert_matches(model.module.weights[0].grad, own.mean(0))
    with pytest.raises(RuntimeError, match="can only be called once"):
        model.register_comm_hook(None, default_hooks.allreduce_hook)


def test_a_hook_of_the_wrong_form_is_refused(world):
    def annotated(state, bucket: int): ...
    def returns(state, bucket) -> int: ...

    model = DistributedDataParallel(Given([(3,)]).to(world.device))
    for hook, error in ((1, TypeError), (annotated, ValueError), (returns, ValueError)):
        with pytest.raises(error, match="Communication hook"):
            model.register_comm_hook(None, hook)


@pytest.mark.world(size=2)
@pytest.mark.parametrize(
    "hook",
    [
        quantization_hooks.quantization_pertensor_hook,
        quantization_hooks.quantization_perchannel_hook,
    ],
    ids=["per_tensor", "per_channel"],
)
def test_quantization_is_off_by_at_most_half_a_step_of_256(world, hook, request):
    if world.backend.collectives == "gloo":
        request.applymarker(known_bug("quantization-on-gloo", RuntimeError))
    own = torch.rand(2, 700) * 2 - 1
    [got], trace = hooked(world, [(700,)], None, hook)(own)
    assert 0 < (got - own.mean(0)).abs().max() <= 2 / 255 / 2 * 1.01
    assert trace[-1].dtype == "uint8"


def power_state(**options):
    return powerSGD_hook.PowerSGDState(
        None, **{"start_powerSGD_iter": 2, "min_compression_rate": 1} | options
    )


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("stacks", [False, True], ids=["apart", "stacked"])
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_powersgd_is_exact_for_gradients_of_its_rank(world, rank, stacks, is_warm):
    state = power_state(
        matrix_approximation_rank=rank,
        batch_tensors_with_same_shape=stacks,
        warm_start=is_warm,
        use_error_feedback=is_warm,
    )
    reduce = hooked(world, [(9, 7), (9, 7), (2,), (3,)], state, powerSGD_hook.powerSGD_hook)
    sent = []
    for _ in range(4):
        own = [torch.randn(9, rank) @ torch.randn(2, rank, 7) for _ in range(2)] + [
            torch.randn(2, n) for n in (2, 3)
        ]
        got, trace = reduce(*own)
        for ours, theirs in zip(got, own, strict=True):
            torch.testing.assert_close(ours, theirs.mean(0), atol=2e-3, rtol=0)
        sent.append([call.shapes[0][0] for call in trace.of("all_reduce")])
    assert sent == [[131]] * 2 + [[5, 2 * 9 * rank, 2 * 7 * rank]] * 2
    assert state.compression_stats() == (262 / (2 * (5 + 32 * rank)), 262, 2 * (5 + 32 * rank))


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize(
    "hook",
    [
        powerSGD_hook.powerSGD_hook,
        pytest.param(powerSGD_hook.batched_powerSGD_hook, marks=known_bug("batched-powersgd")),
    ],
    ids=["by_layer", "batched"],
)
def test_powersgd_keeps_what_it_leaves_out_for_the_next_step(world, hook):
    reduce = hooked(world, [(6, 6)], state := power_state(), hook)
    steps = torch.randn(5, 2, 6, 6)
    results = [reduce(own)[0][0] for own in steps]
    assert [int(torch.linalg.matrix_rank(each, atol=1e-4)) for each in results] == [6, 6, 1, 1, 1]
    left_out = torch.stack(world.exchange(state.error_dict[0])).mean(0).view(6, 6)
    torch.testing.assert_close(sum(results) + left_out, steps.mean(1).sum(0))


@pytest.mark.world(min_size=2)
def test_batched_powersgd_averages_exactly_until_it_starts_to_compress(world):
    reduce = hooked(world, [(6, 6)], power_state(), powerSGD_hook.batched_powerSGD_hook)
    for own in torch.randn(2, 2, 6, 6):
        torch.testing.assert_close(reduce(own)[0][0], own.mean(0))


def test_powersgd_carries_on_from_a_pickled_state(world):
    steps = torch.randn(5, 2, 6, 6)
    reduce = hooked(world, [(6, 6)], state := power_state(), powerSGD_hook.powerSGD_hook)
    for own in steps[:4]:
        reduce(own)
    resumed = hooked(
        world, [(6, 6)], pickle.loads(pickle.dumps(state)), powerSGD_hook.powerSGD_hook
    )
    assert_matches(resumed(steps[4])[0][0], reduce(steps[4])[0][0])


def test_powersgd_refuses_to_start_before_its_buckets_are_final(world):
    with pytest.raises(ValueError, match="start_powerSGD_iter"):
        power_state(start_powerSGD_iter=1)


@pytest.mark.world(size=4)
@pytest.mark.parametrize("averages", [True, False], ids=["in_subgroups", "alone"])
def test_post_local_sgd_narrows_its_average_after_the_warm_up(world, averages):
    pair = world.mesh(outer=2, inner=2)["inner"].get_group()
    state = post_localSGD_hook.PostLocalSGDState(None, pair, 2, averages)
    reduce = hooked(world, [(3,)], state, post_localSGD_hook.post_localSGD_hook)
    for step in range(4):
        [got], _ = reduce(own := torch.randn(4, 3))
        later = own.view(2, 2, 3)[world.rank // 2].mean(0) if averages else own[world.rank]
        assert_matches(got, own.mean(0) if step < 2 else later)


@pytest.mark.world(min_size=2)
def test_local_steps_are_averaged_periodically(world):
    model, expected = Given([(3,), (2, 2)]).to(world.device), torch.zeros(2, 3)

    def build():
        local = torch.optim.SGD(model.parameters(), lr=1)
        return PostLocalSGDOptimizer(local, PeriodicModelAverager(period=2, warmup_steps=1))

    optimizer = build()
    for step, own in enumerate(torch.randn(5, 2, 3)):
        optimizer.zero_grad()
        model([own[world.rank], torch.ones(2, 2)]).backward()
        optimizer.step()
        expected = (expected - own).mean(0).expand(2, 3) if step % 2 else expected - own
        assert_matches(model.weights[0], expected[world.rank])
        state, optimizer = copy.deepcopy(optimizer.state_dict()), build()
        optimizer.load_state_dict(state)
