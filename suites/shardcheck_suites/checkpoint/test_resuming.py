"""Models and optimizers: a resumed run equals one that was never interrupted."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardcheck import assert_matches, check_resume
from shardcheck_suites.support.layouts import Layout, check_layouts
from shardcheck_suites.support.models import Stack, Transformer
from shardcheck_suites.support.releases import known_bug
from shardcheck_suites.support.training import by_block, recompute

pytestmark = pytest.mark.world(needs="coalesced_gather")
MODEL = partial(Stack, width=4, hidden=6, depth=2, buffer=True)


def wrapped_and_sharded(model, mesh):
    recompute(model, "wrapper")
    return by_block()(model, mesh)


WAYS = {
    "ddp": lambda model, mesh: DistributedDataParallel(model),
    "fsdp2": by_block(),
    "wrapped": wrapped_and_sharded,
}


def save(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def two_groups(parameters):
    groups = [{"params": parameters[:3], "lr": 0.02}, {"params": parameters[3:], "eps": 1e-4}]
    return torch.optim.AdamW(groups, foreach=False)


@pytest.mark.world(size=3)
@pytest.mark.parametrize(
    ("saved", "loaded", "size"),
    [
        pytest.param("fsdp2", "fsdp2", 2, marks=pytest.mark.smoke),
        ("fsdp2", "ddp", 3),
        ("ddp", "wrapped", 3),
        ("wrapped", "ddp", 1),
    ],
)
def test_a_run_resumes_under_another_wrapper_and_size(world, saved, loaded, size):
    check_resume(
        world,
        MODEL,
        lambda index: torch.randn(4, 4),
        lambda model, x: model(x).square().mean(),
        WAYS[saved],
        save=save,
        load=load,
        resume_shard=WAYS[loaded],
        resume_size=size,
        optimizer=two_groups,
        steps=1,
    )


def test_tied_weights_stay_tied(world):
    check_resume(
        world,
        partial(Transformer, depth=1, tied=True),
        lambda index: torch.randint(11, (4, 6)),
        lambda model, tokens: model.loss(tokens),
        by_block(),
        save=save,
        load=load,
        steps=1,
    )


@pytest.mark.world(size=4, needs="send_recv")
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Layout(shard=2, tp=2, splits_sequence=True), Layout(shard=3)),
        (Layout(pp=2, shard=2), Layout(replicate=2, tp=2)),
        (Layout(ep=4), Layout(pp=2, ep=2, schedule="Interleaved1F1B")),
    ],
    ids=["tp-fsdp2", "pp-tp", "ep-pp"],
)
def test_a_decoder_resumes_under_other_parallelisms(world, saved, loaded):
    check_layouts(world, saved, loaded, is_async=saved.ep > 1)


@known_bug("empty-strided-shard", dcp.CheckpointException)
@pytest.mark.world(size=6)
def test_a_rank_may_have_no_row_of_a_weight_that_is_split_twice(world, world_tmp_path):
    mesh, saved = world.mesh(dp=3, tp=2), nn.Linear(4, 7)
    layer = parallelize_module(nn.Linear(4, 7).to(world.device), mesh["tp"], ColwiseParallel())
    fully_shard(layer, mesh=mesh["dp"])
    dcp.save(saved.state_dict(), checkpoint_id=world_tmp_path)
    dcp.load(layer.state_dict(), checkpoint_id=world_tmp_path)
    assert_matches(layer.weight, saved.weight, exact=True)


def trained(world, way, seed=0):
    """A model and its optimizer after a step, and the same on the host."""
    both = []
    for device, shard in ((world.device, WAYS[way]), ("cpu", lambda model, mesh: model)):
        torch.default_generator.manual_seed(seed)
        model = shard(MODEL().to(device), world.mesh())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + seed, momentum=0.9)
        model(torch.randn(4, 4).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        both += [model, optimizer]
    return both


def assert_same_state(ours, theirs):
    __tracebackhide__ = True
    (weights, moments), (host_weights, host_moments) = ours, theirs
    assert ([*weights], [*moments["state"]]) == ([*host_weights], [*host_moments["state"]])
    assert moments["param_groups"] == host_moments["param_groups"]
    for name, tensor in weights.items():
        assert_matches(tensor, host_weights[name], name)
    for name, state in moments["state"].items():
        assert_matches(
            state["momentum_buffer"], host_moments["state"][name]["momentum_buffer"], name
        )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("offloads", [False, True], ids=["on_all", "on_the_first"])
def test_a_full_state_has_plain_names_and_tensors(world, way, offloads):
    model, optimizer, host, host_optimizer = trained(world, way)
    options = StateDictOptions(full_state_dict=True, cpu_offload=offloads)
    weights, moments = get_state_dict(model, optimizer, options=options)
    if offloads and world.rank:
        assert (weights, moments) == ({}, {})
        return
    device = "cpu" if offloads else world.device.type
    assert [*weights] == [*host.state_dict()] and gc.isenabled()
    assert [*moments["state"]] == [name for name, _ in host.named_parameters()]
    assert {(type(t), t.device.type) for t in weights.values()} == {(torch.Tensor, device)}
    assert_same_state((weights, moments), get_state_dict(host, host_optimizer))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("broadcasts", [False, True], ids=["from_all", "from_the_first"])
def test_a_full_state_is_split_as_it_is_loaded(world, way, broadcasts):
    model, optimizer, *_ = trained(world, way, seed=1)
    *_, host, host_optimizer = trained(world, way)
    weights, moments = (
        ({}, {}) if broadcasts and world.rank else get_state_dict(host, host_optimizer)
    )
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, moments, options=options)
    assert_same_state(get_state_dict(model, optimizer), get_state_dict(host, host_optimizer))


def test_frozen_parameters_can_be_left_out_and_then_loaded_leniently(world):
    model, *_ = trained(world, "fsdp2")
    model.stem.requires_grad_(False)
    weights = get_model_state_dict(model, options=StateDictOptions(ignore_frozen_params=True))
    assert {*model.state_dict()} - {*weights} == {"stem.weight", "stem.bias"}
    with pytest.raises(RuntimeError, match="Missing key"):
        set_model_state_dict(model, weights)
    outcome = set_model_state_dict(
        model, weights | {"other": 1}, options=StateDictOptions(strict=False)
    )
    assert tuple(outcome) == (["stem.weight", "stem.bias"], ["other"])


def test_several_optimizers_share_one_state_by_name(world):
    model, *_ = trained(world, "ddp")
    rates = {model.module.stem: 0.1, model.module.blocks: 0.2}
    saved, fresh = (
        [torch.optim.Adam(m.parameters(), lr * n) for m, lr in rates.items()] for n in (1, 9)
    )
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    before = [parameter.detach().clone() for parameter in model.parameters()]

    state = get_optimizer_state_dict(model, saved, options=options)
    state["state.stem.bias.exp_avg"].fill_(3)
    set_optimizer_state_dict(model, fresh, state, options=options)

    assert state["param_groups.blocks.1.up.bias.lr"] == 0.2
    assert [optimizer.param_groups[0]["lr"] for optimizer in fresh] == [0.1, 0.2]
    assert fresh[0].state[model.module.stem.bias]["exp_avg"].tolist() == [3] * 4
    assert all(
        p.equal(old) and p.grad is None for p, old in zip(model.parameters(), before, strict=True)
    )
