"""Building on the meta device, and giving the shards their values afterwards."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import distribute_tensor

from shardcheck import assert_gradients_match
from shardcheck_suites.support.models import HOST, MLP, Stack, Transformer
from shardcheck_suites.support.parallel import split_layers
from shardcheck_suites.support.training import (
    BF16,
    ShardSGD,
    assert_parameters_match,
    by_child,
    shard_blocks,
    step,
    train,
    with_reference,
)

SENTINEL = 1337.0


def on_meta(build):
    with torch.device("meta"):
        return build()


def materialise(world, model):
    """Allocate, and check that `reset_parameters` reaches every element."""
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    model.to_empty(device=world.device)
    tensors = [*(p.to_local().detach() for p in model.parameters()), *model.buffers()]
    for tensor in tensors:
        assert tensor.device == world.device
        tensor.fill_(SENTINEL)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert not any((tensor == SENTINEL).any() for tensor in tensors)


def assert_a_step_updates_every_shard(world, model):
    before = [parameter.to_local().detach().clone() for parameter in model.parameters()]
    step(world, model)
    ShardSGD(list(model.parameters())).step()
    for parameter, old in zip(model.parameters(), before, strict=True):
        assert parameter.to_local().isfinite().all()
        assert not old.numel() or not torch.equal(parameter.to_local(), old)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMetaDeviceInit::test_meta_device_1d_init"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("width", [8, 3, 1])
@pytest.mark.parametrize(
    "policy",
    [MixedPrecisionPolicy(), pytest.param(BF16, marks=pytest.mark.world(needs="bf16"))],
    ids=["float32", "bfloat16"],
)
def test_a_meta_model_is_sharded_and_then_materialised(world, width, policy):
    mesh = world.mesh()
    model = on_meta(
        lambda: shard_blocks(Stack(width, 2 * width, 2, buffer=True), mesh, mp_policy=policy)
    )

    materialise(world, model)

    assert_a_step_updates_every_shard(world, model)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMetaDeviceInit::test_meta_device_2d_init"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("width", [8, 3])
def test_a_meta_model_with_tensor_parallelism(world, width):
    model, mesh = on_meta(partial(MLP, width, 2 * width, buffer=True)), world.mesh(dp=2, tp=2)
    split_layers(model, mesh["tp"])
    by_child()(model, mesh["dp"])

    materialise(world, model)

    assert_a_step_updates_every_shard(world, model)


@pytest.mark.world(size=[2, 3])
@pytest.mark.parametrize("offloads", [False, True], ids=["resident", "offloaded"])
def test_a_materialised_model_trains_from_its_shards(world, offloads):
    def shard(model, mesh):
        policy = CPUOffloadPolicy(pin_memory=world.backend.has("pinned_memory"))
        shard_blocks(model, mesh, **({"offload_policy": policy} if offloads else {}))
        model.to_empty(device=HOST if offloads else world.device)
        generator = torch.Generator().manual_seed(world.rank)
        for part in (parameter.to_local().detach() for parameter in model.parameters()):
            part.copy_(torch.randn(part.shape, generator=generator) / 3)

    train(world, partial(on_meta, Stack), shard)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMetaDeviceInit::test_invalid_meta_device_init"
)
def test_a_forward_on_the_meta_device_names_the_parameters(world):
    model, mesh = on_meta(lambda: nn.Sequential(MLP(), MLP())), world.mesh()
    by_child()(model, mesh)

    with pytest.raises(
        RuntimeError, match=r"'0.up.weight', '0.up.bias', '0.down.weight', '0.down.bias'\]"
    ):
        model(torch.ones(1, 5, device=world.device))


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMetaDeviceInit::test_rank0_broadcast_meta_device_init"
)
@pytest.mark.world(size=3)
def test_rank_zero_can_broadcast_a_full_state_dict(world):
    source, batch, reference = with_reference(world, Transformer())
    model = shard_blocks(on_meta(Transformer), world.mesh())
    assert list(model.state_dict()) == list(source.state_dict())

    state = {}
    for name, meta in model.state_dict().items():
        whole = (source.state_dict()[name] * (world.rank == 0)).to(world.device)
        dist.broadcast(whole, src=0)
        state[name] = nn.Parameter(distribute_tensor(whole, meta.device_mesh, meta.placements))
    model.load_state_dict(state, assign=True)

    assert {parameter.device for parameter in model.parameters()} == {world.device}
    assert_parameters_match(model, reference, exact=True)
    model.loss(batch).backward()
    assert_gradients_match(model, reference)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardLazyInit::test_reset_sharded_param_in_lazy_init"
)
@pytest.mark.world(size=[2, 3])
def test_the_first_forward_adopts_a_replaced_parameter(world):
    class Scaled(MLP):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(5))

        def forward(self, x):
            return super().forward(x) * self.scale

    def shard(model, mesh):
        by_child()(model, mesh)
        for layer in model.children():
            layer.to_empty(device=world.device)
            for part in (parameter.to_local().detach() for parameter in layer.parameters()):
                part.copy_(torch.arange(part.numel()).view(part.shape).add(world.rank).sin())
        model.scale = nn.Parameter(model.down.weight.detach().norm(dim=1))

    train(world, partial(on_meta, Scaled), shard)


@pytest.mark.covers(
    "test_fully_shard_init.py::TestFullyShardMetaDeviceInit::test_meta_device_1d_init"
)
@pytest.mark.world(needs="device_memory")
def test_a_meta_model_takes_the_default_mesh_and_an_adam_step(world):
    model = on_meta(lambda: shard_blocks(Stack(3, 6, 1, buffer=True), None))
    materialise(world, model)
    before = model.stem.weight.to_local().detach().clone()

    step(world, model)
    torch.optim.Adam(model.parameters()).step()

    assert model.stem.weight.device_mesh.mesh.tolist() == list(range(world.size))
    assert (model.stem.weight.to_local() != before).all()
