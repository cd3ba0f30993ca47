import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardcheck_suites.support.models import MLP, Stack, Transformer
from shardcheck_suites.support.releases import since
from shardcheck_suites.support.training import (
    as_one,
    recompute,
    shard_blocks,
    step,
    train,
)

Tied = partial(Transformer, tied=True)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardSharedParams::test_train_parity_with_shared_params"
)
@pytest.mark.world(size=[2, 3])
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("how", ["none", "composable"])
def test_weights_tied_inside_the_root(world, reshard, how):
    def shard(model, mesh):
        recompute(model, how)
        shard_blocks(model, mesh, reshard_after_forward=reshard)

    model = train(world, Tied, shard).model

    assert model.head.weight is model.embed.weight


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardSharedParams::test_train_shared_params_uneven_shard"
)
@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize("reshard", [True, False])
def test_tied_modules_in_one_list_update_every_row(world, reshard):
    def shard(model, mesh):
        fully_shard([model.embed, model.head], mesh=mesh, reshard_after_forward=reshard)
        fully_shard(model, mesh=mesh)

    build = partial(Tied, depth=0, words=4 * world.size + 1)
    model = train(world, build, shard, seed=0).model

    torch.manual_seed(0)
    model.embed.unshard()
    assert (model.embed.weight.cpu() != build().embed.weight).any(dim=1).all()


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardSharedParams::test_shared_params_separate_fsdp_groups_error"
)
@since("2.12", "check for weights tied across units")
@pytest.mark.parametrize("head_is_a_unit", [True, False], ids=["two_units", "unit_and_root"])
def test_weights_tied_across_units_are_refused_by_name(world, head_is_a_unit):
    model, mesh = Tied(), world.mesh()
    for module in (model.embed, *([model.head] if head_is_a_unit else []), model):
        fully_shard(module, mesh=mesh)

    with pytest.raises(
        ValueError, match=r"'(head|embed)\.weight'.*already managed by another FSDP group"
    ):
        step(world, model)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardSharedParams::test_layer_by_layer_shard_no_false_positive"
)
def test_blocks_built_and_sharded_one_by_one_are_not_taken_for_tied(world):
    model, mesh = Stack(depth=0), world.mesh()
    for _ in range(8):
        model.blocks.append(fully_shard(MLP(), mesh=mesh))
        gc.collect()  # So that the next block's parameters reuse these ids.
    fully_shard(model, mesh=mesh)

    step(world, model)

    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, 2])
def test_a_module_shared_by_two_blocks_of_one_unit(world, reshard):
    def build():
        model = Stack(depth=2)
        model.blocks[1].up = model.blocks[0].up
        model.blocks[1].down.weight = nn.Parameter(model.blocks[0].down.weight.detach())
        model.blocks[0].down.weight = model.blocks[1].down.weight
        return model

    train(world, build, as_one(reshard_after_forward=reshard))
