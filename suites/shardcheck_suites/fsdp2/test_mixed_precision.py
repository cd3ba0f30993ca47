import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support.models import MLP, Stack, Transformer
from shardcheck_suites.support.releases import since
from shardcheck_suites.support.training import (
    BF16,
    as_one,
    assert_parameters_match,
    by_block,
    by_child,
    hybrid,
    is_sharded,
    largest_dimension,
    step,
    train,
)

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
HALVES = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(bf16, id="bfloat16", marks=pytest.mark.world(needs="bf16")),
        pytest.param(fp16, id="float16", marks=pytest.mark.world(needs="fp16")),
    ],
)
LAYOUTS = pytest.mark.parametrize(
    "options",
    [
        {"reshard_after_forward": True},
        {"reshard_after_forward": False},
        {"reshard_after_forward": 2},
        {"shard_placement_fn": largest_dimension},
        {"shard_placement_fn": largest_dimension, "reshard_after_forward": False},
    ],
    ids=["reshard", "keep", "reshard_to_2", "largest_dimension", "largest_dimension_kept"],
)


def dtypes(trace, op):
    return {getattr(torch, call.dtype) for call in trace.of(op)}


def watch_arguments(module, seen):
    module.register_forward_pre_hook(lambda _, args: seen.append([t.dtype for t in args]))


@pytest.mark.smoke
@pytest.mark.world(size=[1, 2, 3], needs="bf16")
def test_a_transformer_in_bfloat16(world):
    model = train(world, Transformer, by_block(mp_policy=BF16)).model

    assert (
        {p.dtype for p in model.parameters()}
        == {p.grad.dtype for p in model.parameters()}
        == {fp32}
    )


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_compute_dtype"
)
@pytest.mark.world(size=4)
@HALVES
@LAYOUTS
def test_the_compute_dtype_is_also_the_default_reduce_dtype(world, dtype, options):
    shard = by_block(mp_policy=MixedPrecisionPolicy(dtype), **options)

    trace = train(world, partial(Stack, 8, 12, 2), shard, steps=2).traces[-1]

    assert dtypes(trace, "all_gather") == dtypes(trace, "reduce_scatter") == {dtype}


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_reduce_dtype"
)
@pytest.mark.world(size=4, needs="bf16")
@pytest.mark.parametrize(
    ("compute", "reduce"), [(bf16, fp32), (fp32, bf16)], ids=["wide", "narrow"]
)
@LAYOUTS
def test_the_reduce_dtype_is_independent(world, compute, reduce, options):
    shard = by_block(mp_policy=MixedPrecisionPolicy(compute, reduce), **options)

    trace = train(world, partial(Stack, 8, 12, 2), shard, steps=2).traces[-1]

    assert (dtypes(trace, "all_gather"), dtypes(trace, "reduce_scatter")) == ({compute}, {reduce})


@pytest.mark.world(size=4)
@HALVES
def test_hybrid_sharding_reduces_twice_in_the_reduce_dtype(world, dtype):
    shard = by_block(hybrid(world), mp_policy=MixedPrecisionPolicy(dtype))

    trace = train(world, Stack, shard, steps=2).traces[-1]

    assert dtypes(trace, "reduce_scatter") == dtypes(trace, "all_reduce") == {dtype}


@pytest.mark.world(size=[1, 3])
@HALVES
def test_gathered_parameters_are_the_rounded_originals(world, dtype):
    model = MLP()
    reference = copy.deepcopy(model).to(dtype)
    fully_shard(model, mesh=world.mesh(), mp_policy=MixedPrecisionPolicy(dtype)).unshard()

    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_parameters_match(model, reference, exact=True)


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_float16_on_one_submodule"
)
@pytest.mark.world(needs="fp16")
@pytest.mark.parametrize(
    ("layer", "policy", "expected"),
    [
        ("down", MixedPrecisionPolicy(fp16), [fp32, fp16, fp16]),
        ("down", MixedPrecisionPolicy(fp16, cast_forward_inputs=False), [fp32, fp32, fp16]),
        ("up", MixedPrecisionPolicy(fp16, output_dtype=fp32), [fp16, fp32, fp32]),
    ],
    ids=["last", "last_uncast", "first_with_wide_output"],
)
def test_a_policy_on_one_child_casts_only_there(world, layer, policy, expected):
    class Tolerant(nn.Linear):
        def forward(self, x):
            seen.append(x.dtype)
            return super().forward(x.to(self.weight.dtype))

    model, mesh, seen = MLP(), world.mesh(), []
    model.up, model.down = Tolerant(5, 7), Tolerant(7, 5)
    fully_shard(getattr(model, layer), mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)

    loss = step(world, model)

    assert [*seen, loss.dtype] == expected


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_submodules_with_external_inputs"
)
@pytest.mark.world(needs="fp16")
@pytest.mark.parametrize("casts", [True, False])
def test_a_child_casts_what_its_parent_made(world, casts):
    class Child(nn.Linear):
        def forward(self, x, extra, counts, *, named):
            seen.extend(tensor.dtype for tensor in (x, extra, counts, named))
            return super().forward(x)

    class Parent(MLP):
        def forward(self, x):
            seen.append(x.dtype)
            extra = torch.ones(2, device=x.device)
            return self.down(self.up(x), extra, extra.long(), named=extra)

    model, mesh, seen = Parent(), world.mesh(), []
    model.down = Child(7, 5)
    fully_shard(
        model.down, mesh=mesh, mp_policy=MixedPrecisionPolicy(fp16, cast_forward_inputs=casts)
    )
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(fp16))

    step(world, model)

    extra = fp16 if casts else fp32
    assert seen == [fp16, fp16, extra, torch.int64, extra]


def recomputed(world, layer, function):
    """Forward and backward through a checkpoint that recomputes all of `function`."""

    class Root(nn.Module):
        def forward(self, x):
            with set_checkpoint_early_stop(False):
                return checkpoint(function, x, use_reentrant=False)

    root = Root()
    root.layer = layer
    fully_shard(root, mesh=world.mesh())
    root(torch.randn(2, 5, device=world.device, requires_grad=True)).sum().backward()


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_checkpoint_recompute_casts_forward_inputs"
)
@pytest.mark.world(needs="bf16")
def test_recomputation_casts_arguments_as_forward_did(world):
    layer, seen = fully_shard(nn.Linear(5, 5), mesh=world.mesh(), mp_policy=BF16), []
    watch_arguments(layer, seen)

    recomputed(world, layer, layer)

    assert seen == [[bf16], [bf16]]


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_checkpoint_recompute_casts_outputs"
)
@pytest.mark.world(needs="bf16")
def test_recomputation_casts_outputs_as_forward_did(world):
    def function(x):
        output = layer(x.to(bf16))
        seen.append(output.dtype)
        return output

    policy = MixedPrecisionPolicy(bf16, output_dtype=fp32, cast_forward_inputs=False)
    layer, seen = fully_shard(nn.Linear(5, 5), mesh=world.mesh(), mp_policy=policy), []

    recomputed(world, layer, function)

    assert seen == [fp32, fp32]


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_norm_modules_bf16",
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_norm_modules_fp16",
)
@HALVES
@pytest.mark.parametrize("norm", ["layer", "batch_with_cast_statistics", "batch_in_float32"])
def test_normalisation_layers_in_low_precision(world, dtype, norm):
    middle = nn.LayerNorm(4) if norm == "layer" else nn.BatchNorm2d(3)
    model, mesh = nn.Sequential(nn.Conv2d(1, 3, 3), middle, nn.Conv2d(3, 2, 3)), world.mesh()
    for module in (*model, model):
        wide = module is middle and norm == "batch_in_float32"
        policy = MixedPrecisionPolicy(output_dtype=dtype) if wide else MixedPrecisionPolicy(dtype)
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if norm == "batch_with_cast_statistics":
        middle.running_mean, middle.running_var = (
            middle.running_mean.to(dtype),
            middle.running_var.to(dtype),
        )

    output = model(torch.randn(2, 1, 6, 6, device=world.device))
    output.sum().backward()

    assert output.dtype == dtype
    assert all(parameter.grad.to_local().isfinite().all() for parameter in model.parameters())


@pytest.mark.world(needs="bf16")
def test_a_policy_leaves_buffers_alone(world):
    model = train(world, partial(MLP, buffer=True), as_one(mp_policy=BF16), steps=1).model

    assert model.shift.dtype == fp32


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionCasts::test_clamp_reduce_dtype"
)
@pytest.mark.world(min_size=2, needs="bf16")
def test_the_reduce_dtype_survives_a_conversion_of_the_model(world):
    model, policy = MLP().to(bf16), MixedPrecisionPolicy(bf16, bf16)
    by_child(mp_policy=policy)(model, world.mesh())
    model.to(fp32)

    with record_collectives() as trace:
        step(world, model)

    assert policy.reduce_dtype == bf16
    assert dtypes(trace, "reduce_scatter") == {bf16}
    assert model.up.weight.grad.to_local().dtype == fp32


@pytest.mark.world(min_size=2, needs="bf16")
def test_low_precision_parameters_can_reduce_in_float32(world):
    shard = as_one(mp_policy=MixedPrecisionPolicy(reduce_dtype=fp32))

    parity = train(world, lambda: MLP().to(bf16), shard, lambda m, x: m.loss(x.to(m.up.bias.dtype)))

    assert dtypes(parity.traces[-1], "reduce_scatter") == {fp32}


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionJVP::test_no_warmup_jvp_reshard_after_forward_false"
)
@since("2.13", "support for forward-mode differentiation")
@pytest.mark.world(needs="bf16")
@pytest.mark.parametrize("uses_primal", [False, True], ids=["constant", "linear"])
def test_a_first_forward_inside_jvp(world, uses_primal):
    first, second = nn.Linear(5, 5, device="meta"), nn.Linear(5, 3, device="meta")
    for layer in (first, second):
        fully_shard(layer, mesh=world.mesh(), mp_policy=BF16, reshard_after_forward=False)
        layer.to_empty(device=world.device)
        for part in (parameter.to_local().detach() for parameter in layer.parameters()):
            part.copy_(torch.arange(part.numel()).view(part.shape).add(world.rank).sin())
    weight = torch.cat(world.exchange(second.weight.to_local().detach()))
    x = torch.randn(2, 5, device=world.device)
    hidden = first(x)

    output, tangent = torch.func.jvp(lambda x: second(x if uses_primal else hidden), (x,), (x,))

    assert (output.shape, output.dtype) == ((2, 3), bf16)
    assert_matches(tangent, x.cpu() @ weight.T * uses_primal)
    (output.sum() + tangent.sum()).backward()
    assert is_sharded(second) and second.weight.grad is not None
