"""Activation checkpointing, and units made of a list of modules."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from shardcheck import assert_gradients_match, assert_matches, record_collectives
from shardcheck_suites.support.models import MLP, Stack, Transformer
from shardcheck_suites.support.releases import feature, since
from shardcheck_suites.support.training import (
    BF16,
    batches,
    by_block,
    is_sharded,
    local,
    mesh_of,
    recompute,
    shard_blocks,
    step,
    train,
    units,
    with_reference,
)

partial_groups = since("2.13", "support for list units of which only some modules run")


def grouped(reshard, how, grouping):
    def shard(model, mesh):
        recompute(model, how)
        unit = partial(fully_shard, mesh=mesh, reshard_after_forward=reshard)
        if grouping == "lists":
            unit(model.blocks[0])
            unit(list(model.blocks[1:]))
            unit([model.embed, model.position])
            model.embed.set_unshard_in_backward(False)
            unit([model.norm, model.head])
        else:
            for block in model.blocks:
                unit(block)
            if grouping == "tied_list":
                unit([model.embed, model.head])
        unit(model)

    return shard


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_train_parity_with_activation_checkpointing"
)
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("how", ["composable", "utils", "wrapper"])
@pytest.mark.parametrize("grouping", ["blocks", "tied_list", "lists"])
def test_checkpointed_blocks(world, reshard, how, grouping):
    model = partial(Transformer, depth=3, tied=grouping != "lists")

    train(world, model, grouped(reshard, how, grouping), steps=2)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_train_parity_with_activation_checkpointing"
)
@pytest.mark.world(needs="compile")
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("how", ["utils", "wrapper"])
@pytest.mark.parametrize("grouping", ["blocks", "tied_list", "lists"])
def test_checkpointed_blocks_under_a_compiled_root(world, reshard, how, grouping):
    def shard(model, mesh):
        grouped(reshard, how, grouping)(model, mesh)
        model.compile(backend="aot_eager")

    # A fused kernel counts as random, and the compiler can replay only torch's own devices' draws.
    with sdpa_kernel(SDPBackend.MATH):
        train(world, partial(Transformer, depth=3, tied=grouping != "lists"), shard, steps=2)


def test_reentrant_checkpointing(world):
    class Reentrant(Stack):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = x + checkpoint(block, x, use_reentrant=True)
            return x

    train(world, Reentrant, by_block())


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_double_forward_with_nested_fsdp_and_checkpoint"
)
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("how", ["composable", "utils"])
def test_two_forwards_through_nested_checkpointed_units(world, reshard, how):
    def shard(model, mesh):
        recompute(model, how)
        for block in model.blocks:
            for module in (block.attention, block.feed):
                fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        shard_blocks(model, mesh, reshard_after_forward=reshard)

    train(
        world,
        Transformer,
        shard,
        lambda model, batch: (model(batch) - model(batch.flip(1))).square().mean(),
    )


def head_in_a_list(reshard=True, policy=None, body_policy=None, how="none"):
    def shard(model, mesh):
        recompute(model, how)
        tied = [model.embed] if model.head.weight is model.embed.weight else []
        options = {"mesh": mesh, "reshard_after_forward": reshard}
        fully_shard(
            [*tied, model.norm, model.head], **options, mp_policy=policy or MixedPrecisionPolicy()
        )
        shard_blocks(model, **options, mp_policy=body_policy or MixedPrecisionPolicy())

    return shard


def chunked_loss(model, batch, after_chunk=lambda: None, after_forward=lambda: None):
    """Run the head alone on detached chunks, then send their gradients through the rest."""
    hidden = model(batch, with_head=False)
    after_forward()
    chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2)]
    total = 0
    for chunk in chunks:
        part = (
            model.head(chunk.to(chunk.dtype if chunk.itemsize > 2 else torch.float32))
            .square()
            .mean()
        )
        part.backward()
        after_chunk()
        total = total + part.detach()
    return total, partial(hidden.backward, torch.cat([chunk.grad for chunk in chunks]))


def whole_chunked_loss(model, batch):
    total, finish = chunked_loss(model, batch)
    finish()
    return total


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_then_standalone"
)
@partial_groups
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    ("reshard", "how"), [(True, "none"), (False, "none"), (True, "utils"), (1, "none")]
)
def test_a_head_that_runs_alone_on_chunks(world, tied, reshard, how):
    model = partial(Transformer, depth=1, tied=tied)

    train(world, model, head_in_a_list(reshard, how=how), whole_chunked_loss)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_then_standalone"
)
@partial_groups
@pytest.mark.world(needs="bf16")
def test_each_member_of_a_partly_run_list_casts_its_output(world):
    model = Transformer(depth=1)
    head_in_a_list(policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))(model, world.mesh())

    hidden = model(model.example().to(world.device), with_head=False)
    logits = model.head(hidden.detach().float().requires_grad_())

    assert (hidden.dtype, logits.dtype) == (torch.bfloat16, torch.bfloat16)
    logits.sum().backward()
    hidden.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_grad_accum_chunked"
)
@partial_groups
@pytest.mark.parametrize("reshard", [True, False])
def test_chunked_heads_accumulate_over_microbatches(world, reshard):
    def loss(model, batch):
        total = 0
        for index in range(3):
            model.set_requires_gradient_sync(index == 2)
            model.set_is_last_backward(index == 2)
            total = total + whole_chunked_loss(model, batch.roll(index, 1))
        return total

    train(world, partial(Transformer, depth=1), head_in_a_list(reshard), loss)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_reshard_toggle"
)
@partial_groups
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("reshard", [True, False])
def test_a_head_can_stay_gathered_between_chunks(world, tied, reshard):
    def loss(model, batch):
        def look():
            states.append(is_sharded(model.head))

        def stop_resharding():
            look()
            model.head.set_reshard_after_forward(False)
            model.head.set_reshard_after_backward(False)

        states = []
        total, finish = chunked_loss(model, batch, look, stop_resharding)
        model.head.set_reshard_after_forward(reshard)
        model.head.set_reshard_after_backward(True)
        model.head.reshard()
        assert states == [reshard and bool(units(model)), False, False]
        assert is_sharded(model.head) == bool(units(model))
        finish()
        return total

    train(world, partial(Transformer, depth=1, tied=tied), head_in_a_list(reshard), loss)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_double_partial_forward_then_backward"
)
def test_two_forwards_that_both_skip_the_head(world):
    def loss(model, batch):
        return (model(batch, with_head=False) * model(batch.flip(0), with_head=False)).mean()

    model = train(world, partial(Transformer, depth=1), head_in_a_list(), loss).model

    assert model.head.weight.grad is None


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_grouped_module_cast_forward_inputs"
)
@partial_groups
@pytest.mark.world(needs="bf16")
def test_each_member_of_a_list_casts_its_arguments(world):
    class Widening(MLP):
        def forward(self, x):
            return self.down(self.up(x).to(x.dtype))

    def shard(model, mesh):
        fully_shard([model.up, model.down], mesh=mesh, mp_policy=BF16)
        fully_shard(model, mesh=mesh)

    model = train(world, Widening, shard).model

    assert model(model.example().to(world.device)).dtype == torch.bfloat16


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_reset_iter_state_after_exception"
)
@feature("reset_iter_state")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize(("layout", "reshard"), [("fsdp", True), ("fsdp", 2), ("hsdp", True)])
def test_training_goes_on_after_an_error_and_a_reset(world, moment, layout, reshard):
    def fail(*_):
        raise ZeroDivisionError

    model, batch, reference = with_reference(world, Transformer(depth=3))
    head_in_a_list(reshard)(model, mesh_of(world, layout))
    model.blocks[1].set_modules_to_forward_prefetch([model.blocks[2]])
    with record_collectives() as usual:
        model.loss(batch).backward()
    layer = model.blocks[1].feed.up
    hook = (
        layer.register_forward_hook if moment == "forward" else layer.register_full_backward_hook
    )(fail)
    model.set_requires_all_reduce(False)
    with pytest.raises(ZeroDivisionError):
        model.loss(batch.flip(1)).backward()
    hook.remove()

    model.reset_iter_state()

    assert is_sharded(model)
    model.set_requires_all_reduce(True)
    model.zero_grad()
    with record_collectives() as recovered:
        model.loss(batch).backward()
    assert str(recovered) == str(usual)
    assert_gradients_match(model.blocks[0], reference.blocks[0])
    assert_gradients_match(model.blocks[2], reference.blocks[2])
    assert_gradients_match(model.head, reference.head)


@feature("reset_iter_state")
def test_only_the_root_may_be_reset(world):
    model = shard_blocks(Stack(), world.mesh())
    step(world, model)

    with pytest.raises(RuntimeError, match="must be called on the root"):
        model.blocks[0].reset_iter_state()


def test_a_list_may_name_a_module_and_its_child(world):
    def shard(model, mesh):
        members = [model.blocks[0], model.blocks[0].up, model.blocks[1]]
        assert fully_shard(members, mesh=mesh) is members
        fully_shard(model, mesh=mesh)

    model = train(world, Stack, shard).model

    assert type(model.blocks[0].up) is nn.Linear


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_then_standalone"
)
@partial_groups
@pytest.mark.world(needs="bf16")
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("where", ["on_the_list", "everywhere"])
def test_a_head_that_runs_alone_on_chunks_casts_its_outputs(world, tied, reshard, where):
    def build():
        model = Transformer(depth=1, tied=tied)
        for layer in (model.blocks[0], model.norm):  # Each takes what a unit has narrowed.
            layer.register_forward_pre_hook(lambda m, args: args[0].to(next(m.parameters()).dtype))
        return model

    def loss(model, batch):
        hidden = model(batch, with_head=False)
        chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2)]
        total, gradients = 0, []
        for chunk in chunks:
            logits = model.head(chunk.to(model.head.weight.dtype))
            (part := logits.square().mean()).backward()
            total = total + part.detach()
            gradients.append(local(model.head.weight.grad).clone())
        hidden.backward(torch.cat([chunk.grad for chunk in chunks]))
        if units(model):
            assert hidden.dtype == logits.dtype == torch.bfloat16
            assert not torch.equal(*gradients)
        return total

    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    shard = head_in_a_list(reshard, policy, body_policy=policy if where == "everywhere" else None)

    train(world, build, shard, loss, steps=2)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_then_standalone",
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_partial_group_forward_grad_accum_chunked",
)
@partial_groups
@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_chunked_head_gets_the_same_gradients_in_a_list_as_alone(world, microbatches):
    alone, mesh = Transformer(depth=1), world.mesh()
    listed, batch = copy.deepcopy(alone), batches(world, alone)[world.rank].to(world.device)
    head_in_a_list()(listed, mesh)
    for module in (alone.norm, alone.head):
        fully_shard(module, mesh=mesh)
    shard_blocks(alone, mesh, reshard_after_forward=True)

    for model in (alone, listed):
        for index in range(microbatches):
            model.set_requires_gradient_sync(index == microbatches - 1)
            model.set_is_last_backward(index == microbatches - 1)
            whole_chunked_loss(model, batch.roll(index, 1))

    for (name, ours), theirs in zip(listed.named_parameters(), alone.parameters(), strict=True):
        assert_matches(local(ours.grad), local(theirs.grad), name)
