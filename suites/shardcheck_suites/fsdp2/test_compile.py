from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from shardcheck import assert_gradients_match, assert_matches
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Stack, Transformer
from shardcheck_suites.support.releases import known_bug, since
from shardcheck_suites.support.training import (
    BF16,
    as_one,
    recompute,
    shard_blocks,
    train,
    with_reference,
)

pytestmark = pytest.mark.world(needs="compile")


def counting(graphs, then="eager"):
    def backend(graph, examples):
        graphs.append(graph)
        return internals.lookup_compiler(then)(graph, examples)

    return backend


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group",
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group_unshard_async_op",
    "test_fully_shard_training.py::TestFullyShard1DTrainingCompose::test_train_parity_with_activation_checkpointing",
)
@pytest.mark.parametrize("variant", ["plain", "asynchronous", "checkpointed"])
def test_a_compiled_root_trains(world, variant):
    def shard(model, mesh):
        recompute(model, "wrapper" if variant == "checkpointed" else "none")
        shard_blocks(model, mesh, reshard_after_forward=True).compile(backend="aot_eager")
        if variant == "asynchronous":
            internals.gather_asynchronously(model)

    train(world, partial(Stack, depth=1), shard, steps=2)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_a_compiled_root_trains_however_units_reshard(world, reshard):
    def shard(model, mesh):
        shard_blocks(model, mesh, reshard_after_forward=reshard).compile(backend="aot_eager")

    train(world, Transformer, shard, steps=2)


@pytest.mark.slow
@pytest.mark.world(needs="codegen")
def test_blocks_compiled_to_machine_code_train(world):
    def shard(model, mesh):
        for block in model.blocks:
            block.compile(backend=world.backend.compiler)
        shard_blocks(model, mesh)

    train(world, partial(Stack, depth=2), shard, steps=2)


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompileCompute::test_disable_compiling_hooks"
)
def test_the_compiler_sees_the_model_and_not_the_hooks(world):
    model, batch, reference = with_reference(world, MLP())
    graphs = []
    fully_shard(model, mesh=world.mesh()).compile(backend=counting(graphs))

    model.loss(batch).backward()

    assert_gradients_match(model, reference)
    [graph] = graphs
    assert [node.target for node in graph.graph.nodes if node.op == "call_method"] == ["tanh"]
    traced = {path.rpartition("/")[2] for path in internals.files_traced_by_dynamo()}
    assert not traced & {"_fsdp_param_group.py", "_fsdp_param.py", "_fsdp_collectives.py"}


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompileCompute::test_compiled_autograd_fsdp2_backward"
)
@since("2.12", "compiled autograd around FSDP2's hooks")
@pytest.mark.parametrize(
    "batch_needs_gradient", [True, pytest.param(False, marks=known_bug("compiled-autograd-root"))]
)
def test_compiled_autograd_breaks_its_graph_at_the_hooks(world, batch_needs_gradient):
    model, batch, reference = with_reference(world, MLP())
    fully_shard(model, mesh=world.mesh())
    graphs = []

    with internals.compiled_autograd(torch.compile(backend=counting(graphs, "aot_eager"))):
        model.loss(batch.requires_grad_(batch_needs_gradient)).backward()
    world.backend.synchronize()  # The callback that would wait for the reduction is dropped too.

    assert_gradients_match(model, reference)
    assert internals.dynamo_counters["compiled_autograd"]["captures"] == 1
    assert len(graphs) >= 2


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompileCompute::test_compiled_autograd_fsdp2_backward"
)
@since("2.12", "compiled autograd around FSDP2's hooks")
def test_compiled_autograd_makes_two_graphs_of_one_unit(world):
    model, batch, reference = with_reference(world, MLP())
    fully_shard(model, mesh=world.mesh())
    graphs = []

    with internals.compiled_autograd(torch.compile(backend=counting(graphs, "aot_eager"))):
        (output := model(batch)).sum().backward()

    world.backend.synchronize()
    assert_matches(output, reference(batch.cpu().double()))
    assert (internals.dynamo_counters["compiled_autograd"]["captures"], len(graphs)) == (1, 2)


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompileCompute::test_compile_optimizer_uneven_shard"
)
@pytest.mark.world(needs="bf16")
def test_a_compiled_optimizer_steps_uneven_shards(world):
    class Convolution(MLP):
        def __init__(self):
            nn.Module.__init__(self)
            self.layer = nn.Conv2d(1, 47, 1, bias=False)

        def forward(self, x):
            return self.layer(x.view(1, 1, 4, 5))

    def optimizer(parameters):
        adam = torch.optim.Adam(parameters, lr=1e-2, foreach=False)
        if isinstance(parameters[0], DTensor):
            adam.step = torch.compile(adam.step, backend="aot_eager")
        return adam

    train(
        world,
        Convolution,
        as_one(mp_policy=BF16, reshard_after_forward=False),
        optimizer=optimizer,
        steps=2,
    )


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompileCompute::test_tp_mixed_precision_dtensor_spec_dtype"
)
@pytest.mark.world(size=4, needs="bf16")
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_gathered_dtensor_describes_its_compute_dtype(world, compiles):
    mesh, layer = world.mesh(dp=2, tp=2), nn.Linear(8, 4, bias=False)
    parallelize_module(layer, mesh["tp"], RowwiseParallel())
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    if compiles:
        layer.compile(backend="eager")
    fully_shard(
        layer,
        mesh=mesh["dp"],
        mp_policy=policy,
        reshard_after_forward=False,
        shard_placement_fn=lambda _: Shard(0),
    )

    output = layer(torch.ones(2, 4, dtype=torch.bfloat16, device=world.device))

    assert layer.weight.to_local().dtype == internals.spec_dtype(layer.weight) == torch.bfloat16
    output.sum().backward()
    assert_matches(layer.weight.grad, torch.full((4, 8), 2.0))


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompile::test_dynamo_trace_use_training_state"
)
def test_the_training_state_context_can_be_traced(world):
    group, graphs = internals.group_of(fully_shard(MLP(), mesh=world.mesh())), []

    def function(x):
        with group.use_training_state(internals.TrainingState.FORWARD):
            return (
                x + 1 if internals.training_state(group) == internals.TrainingState.FORWARD else x
            )

    compiled = torch.compile(function, backend=counting(graphs, "aot_eager"), fullgraph=True)

    assert compiled(torch.zeros(1, device=world.device)).item() == 1
    assert [sum(node.op == "call_function" for node in g.graph.nodes) for g in graphs] == [1]
    assert internals.training_state(group) == internals.TrainingState.IDLE


@pytest.mark.covers("test_fully_shard_compile.py::TestFullyShardCompile::test_trace_fsdp_copy_")
def test_the_copy_op_sees_a_write_through_another_view(world):
    with internals.scoped_library("shardcheck_test", "FRAGMENT") as library:
        library.define("add_one(Tensor x, Tensor(a!) out) -> ()")
        library.impl(
            "add_one", lambda x, out: (out.copy_(x + 1), None)[1], "CompositeExplicitAutograd"
        )

        def function(x):
            buffer = torch.zeros(2, device=x.device)
            torch.ops.shardcheck_test.add_one(x, buffer.view(-1))
            torch.ops.fsdp.copy_(x, buffer.view(-1))

        x = torch.tensor([1.0, 2.0])
        torch.compile(function, backend="aot_eager")(x)

    assert x.tolist() == [2.0, 3.0]


@pytest.mark.covers(
    "test_fully_shard_compile.py::TestFullyShardCompile::test_dynamo_recompiles_on_fsdp_layers"
)
def test_compiled_layers_of_different_shapes_inside_fsdp1(world):
    layers = [nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 9)]
    batch = torch.randn(2, 5)
    expected = nn.Sequential(*layers)(batch)
    model = nn.Sequential(*(torch.compile(layer, backend="aot_eager") for layer in layers))

    wrapped = FullyShardedDataParallel(
        model.to(world.device), device_id=world.device, use_orig_params=True
    )

    assert_matches(wrapped(batch.to(world.device)), expected)
