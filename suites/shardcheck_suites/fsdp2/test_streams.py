"""Stream order. Reading a value orders the host after the device and hides a missing wait, so
these tests run all their steps with no read in between.

A backend with `stream_order` fails on any race. On real streams, delays widen the windows.
"""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from shardcheck import assert_matches
from shardcheck_suites.support import comms, internals
from shardcheck_suites.support.delays import calibrate, delay
from shardcheck_suites.support.models import Stack
from shardcheck_suites.support.parallel import Mixtures, shard_experts_apart
from shardcheck_suites.support.releases import feature, since
from shardcheck_suites.support.training import (
    ShardSGD,
    batches,
    by_block,
    hybrid,
    local,
    mesh_of,
    shard_blocks,
    step,
    units,
)

pytestmark = pytest.mark.world(needs="streams")
STEPS = 3


@pytest.fixture(autouse=True)
def _calibrated_delays(world):
    calibrate(world)


def backward(model, batch):
    loss = model.loss(batch)
    loss.backward()
    return loss.detach()


def run_ahead(
    world, build, shard, run=backward, after_step=lambda model: None, dtype=torch.float32
):
    """Train without reading, then compare every loss and the final parameters with the host's."""
    model = build()
    reference = copy.deepcopy(model).double()
    data = [batches(world, model) for _ in range(STEPS)]
    ours = [each[world.rank].to(world.device) for each in data]
    shard(model, world.mesh())
    optimizer, losses = ShardSGD(list(model.parameters())), []

    for batch in ours:
        losses.append(run(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        after_step(model)

    optimizer = ShardSGD(list(reference.parameters()))
    for loss, each in zip(losses, data, strict=True):
        expected = [run(reference, batch.double()) for batch in each][world.rank]
        assert_matches(loss.to(dtype), expected, "the loss")
        for parameter in reference.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad / world.size
        optimizer.step()
        optimizer.zero_grad()
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_matches(ours.to(dtype), theirs, name)


def delay_collectives(world, model, delayed):
    for name in ("all_gather", "reduce_scatter"):
        if delayed in (name, "all"):
            getattr(comms, f"before_{name}")(model, lambda *_: delay(world))


def delayed_step(world, delayed):
    def run(model, batch):
        loss = model.loss(batch)
        if delayed in ("forward", "all") and units(model):
            delay(world)
        loss.backward()
        if delayed in ("optimizer", "all") and units(model):
            delay(world)
        return loss.detach()

    return run


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group",
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group_unshard_async_op",
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group_cpu_offload_eager",
)
@feature("set_custom_all_gather")
@pytest.mark.parametrize("delayed", ["forward", "all_gather", "reduce_scatter", "optimizer", "all"])
@pytest.mark.parametrize(
    "variant",
    [
        "plain",
        "asynchronous",
        "pageable",
        pytest.param("pinned", marks=pytest.mark.world(needs="pinned_memory")),
    ],
)
def test_a_slow_stream_changes_nothing(world, variant, delayed):
    def shard(model, mesh):
        offloads = (
            {"offload_policy": CPUOffloadPolicy(variant == "pinned")}
            if variant in ("pageable", "pinned")
            else {}
        )
        shard_blocks(model, mesh, reshard_after_forward=True, **offloads)
        if variant == "asynchronous":
            internals.gather_asynchronously(model)
        delay_collectives(world, model, delayed)

    run_ahead(world, Stack, shard, delayed_step(world, delayed))


def accumulate(method):
    def run(model, batch):
        for index in range(3):
            if units(model):
                getattr(model, method)(index == 2)
                model.set_is_last_backward(index == 2)
            loss = backward(model, batch.roll(index, 1) / 2)
        return loss

    return run


def evaluate_first(model, batch):
    with torch.no_grad():
        model(batch)
        model(batch)
    return backward(model, batch)


def twice(model, batch):
    loss = model.loss(batch) + model.loss(batch / 2)
    loss.backward()
    return loss.detach()


RUNS = {
    "plain": backward,
    "held_sync": accumulate("set_requires_gradient_sync"),
    "held_all_reduce": accumulate("set_requires_all_reduce"),
    "evaluation": evaluate_first,
    "two_forwards": twice,
}


@pytest.mark.smoke
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("layout", "reshard"),
    [("fsdp", True), ("fsdp", False), ("fsdp", 2), ("hsdp", True), ("replicated", True)],
)
@pytest.mark.parametrize("run", RUNS)
def test_steps_in_a_row(world, layout, reshard, run):
    run_ahead(
        world, Stack, by_block(mesh_of(world, layout), reshard_after_forward=reshard), RUNS[run]
    )


@pytest.mark.covers(
    "test_fully_shard_memory.py::TestFullyShardHSDPSyncCorrectness::test_ar_buffer_lifetime_mixed_dtype"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("run", ["plain", "held_all_reduce", "two_forwards"])
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bfloat16, id="bfloat16", marks=pytest.mark.world(needs="bf16")),
        pytest.param(torch.float16, id="float16", marks=pytest.mark.world(needs="fp16")),
    ],
)
def test_a_buffer_outlives_its_all_reduce(world, dtype, run):
    def shard(model, _):
        shard_blocks(model, hybrid(world), mp_policy=MixedPrecisionPolicy(dtype, dtype))
        for unit in units(model):
            unit.set_all_reduce_hook(lambda _: delay(world))

    run_ahead(world, Stack, shard, RUNS[run], dtype=torch.bfloat16)


@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_backwards_that_are_not_the_last_each_reduce(world, layout):
    def run(model, batch):
        for index in range(3):
            if units(model):
                model.set_is_last_backward(index == 2)
            loss = backward(model, batch.roll(index, 1) / 2)
        return loss

    run_ahead(world, Stack, by_block(mesh_of(world, layout)), run)


@pytest.mark.parametrize("own_stream", [False, True], ids=["default", "own_stream"])
def test_an_all_reduce_hook_runs_between_the_reduction_and_the_step(world, own_stream):
    def shard(model, mesh):
        for unit in units(shard_blocks(model, mesh)):
            unit.set_all_reduce_hook(
                lambda output: output.mul_(1), stream=world.backend.stream() if own_stream else None
            )

    run_ahead(world, Stack, shard)


@pytest.mark.parametrize(
    "buffers", [1, pytest.param(3, marks=feature("set_reduce_scatter_max_input_buffers"))]
)
def test_prefetching_ahead(world, buffers):
    def shard(model, mesh):
        blocks = list(shard_blocks(model, mesh).blocks)
        for index, block in enumerate(blocks):
            block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 3])
            block.set_modules_to_backward_prefetch(blocks[max(index - 2, 0) : index][::-1])
        if buffers > 1:
            model.set_reduce_scatter_max_input_buffers(buffers)

    run_ahead(world, partial(Stack, depth=4), shard)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["on_streams", "asynchronous"])
def test_a_prefetch_that_nobody_uses_is_waited_for(world, asynchronous):
    def shard(model, mesh):
        shard_blocks(model, mesh, reshard_after_forward=True)
        model.blocks[0].set_modules_to_backward_prefetch([model.blocks[2]])
        if asynchronous:
            internals.gather_asynchronously(model)

    run_ahead(world, Stack, shard)


@pytest.mark.world(needs="stream_order")
@pytest.mark.parametrize("asynchronous", [False, True], ids=["on_streams", "asynchronous"])
def test_nothing_is_in_flight_after_backward(world, asynchronous):
    model = shard_blocks(Stack(), world.mesh(), reshard_after_forward=True)
    model.blocks[0].set_modules_to_backward_prefetch([model.blocks[2]])
    if asynchronous:
        internals.gather_asynchronously(model)
    batch = model.example().to(world.device)

    *operations, afterwards = operations_of(world, lambda: backward(model, batch).clone())

    assert all(operation.precedes(afterwards) for operation in operations)


@feature("reset_iter_state")
@pytest.mark.world(min_size=2, needs="stream_order")
def test_a_reset_on_another_stream_waits_for_the_last_copy_out(world):
    model = shard_blocks(Stack(), world.mesh())
    model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)

    with world.backend.timeline() as operations:
        with pytest.raises(ZeroDivisionError):
            step(world, model)
        with world.backend.use_stream(world.backend.stream()):
            model.reset_iter_state()
            torch.ones(1, device=world.device)

    assert operations[-2].precedes(operations[-1])


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_non_root_forward_backward"
)
def test_a_child_called_alone_waits_for_the_step(world):
    def run(model, batch):
        if not units(model) or is_initialised:
            return backward(model.blocks[0], batch)
        with torch.no_grad():
            model(batch)
        model.reshard()
        is_initialised.append(True)
        return run(model, batch)

    is_initialised = []

    run_ahead(world, Stack, by_block(), run, after_step=lambda _: delay(world))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_post_optim_event"
)
def test_an_event_after_the_step_is_all_that_the_next_gather_waits_for(world):
    def after_step(model):
        model.set_post_optim_event(world.backend.current_stream().record_event())
        delay(world)

    run_ahead(world, Stack, by_block(), after_step=after_step)


def test_an_event_after_the_step_serves_one_step_only(world):
    def after_step(model):
        if not events:
            events.append(world.backend.current_stream().record_event())
            model.set_post_optim_event(events[0])

    events = []

    run_ahead(world, Stack, by_block(), after_step=after_step)


class Headed(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.norm, self.head = nn.LayerNorm(5), nn.Linear(5, 3)

    def forward(self, x):
        return self.norm(super().forward(x))


@since("2.13", "support for list units of which only some modules run")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_a_head_that_runs_alone_on_chunks(world, layout):
    def shard(model, _):
        mesh = mesh_of(world, layout)
        fully_shard([model.norm, model.head], mesh=mesh)
        shard_blocks(model, mesh)

    def run(model, batch):
        hidden = model(batch)
        chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2)]
        for chunk in chunks:
            (loss := model.head(chunk).square().mean()).backward()
            local(model.head.weight.grad).clone()  # No end-of-backward callback has waited for it.
        hidden.backward(torch.cat([chunk.grad for chunk in chunks]))
        return loss.detach()

    run_ahead(world, Headed, shard, run)


def operations_of(world, action):
    with world.backend.timeline() as operations:
        action()
    return operations


def named(operations, *parts):
    return [operation for operation in operations if any(part in operation.name for part in parts)]


def overlapping(collectives, others):
    return [any(collective.can_overlap(other) for other in others) for collective in collectives]


@feature("reset_iter_state")
@pytest.mark.world(size=4, needs="stream_order")
@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize("variant", ["fsdp", "hsdp", "fewer_ranks", "asynchronous"])
def test_a_reset_waits_for_everything_in_flight(world, moment, variant):
    def fail(*_):
        raise ZeroDivisionError

    model, mesh = Stack(depth=4), mesh_of(world, "hsdp" if variant == "hsdp" else "fsdp")
    shard_blocks(model, mesh, reshard_after_forward=2 if variant == "fewer_ranks" else True)
    model.blocks[1].set_modules_to_forward_prefetch([model.blocks[2]])
    if variant == "asynchronous":
        internals.gather_asynchronously(model)
    layer, batch = model.blocks[1].up, model.example().to(world.device)
    hook = (
        layer.register_forward_hook if moment == "forward" else layer.register_full_backward_hook
    )(fail)

    with world.backend.timeline() as operations:
        with pytest.raises(ZeroDivisionError):
            backward(model, batch)
        model.reset_iter_state()
        batch.clone()

    assert all(operation.precedes(operations[-1]) for operation in operations)
    hook.remove()
    backward(model, batch)


@pytest.mark.covers(
    "test_fully_shard_overlap.py::TestFullyShardOverlap::test_fully_shard_training_overlap"
)
@pytest.mark.world(size=4, needs="stream_order")
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_only_the_first_gather_and_the_last_reduction_are_exposed(world, layout):
    model = shard_blocks(Stack(), mesh_of(world, layout), reshard_after_forward=True)
    batch, losses = model.example().to(world.device), []

    forward = operations_of(world, lambda: losses.append(model.loss(batch)))
    back = operations_of(world, losses[0].backward)

    gathers = named(forward, "allgather")
    assert overlapping(gathers, named(forward, "mm")) == [False, True, True, True]
    # The root computes nothing before the last block, so both of their gathers come first.
    assert overlapping(named(back, "allgather"), named(back, "mm")) == [False, False, True, True]
    assert overlapping(named(back, "reduce_scatter"), named(back, "mm")) == [
        True,
        True,
        True,
        False,
    ]
    copies = [copy for copy in named(forward, "copy_") if copy.stream not in (0, gathers[0].stream)]
    assert overlapping(gathers, copies) == [True, True, True, False]
    copy_outs = [copy for copy in named(forward, "copy_") if copy.stream == 0]
    assert overlapping(gathers, copy_outs) == [False, True, True, True]
    if layout == "hsdp":
        assert overlapping(named(back, "allreduce"), named(back, "reduce_scatter")) == [
            True,
            True,
            True,
            False,
        ]


@pytest.mark.covers(
    "test_fully_shard_overlap.py::TestFullyShardOverlap::test_fully_shard_post_optim_event_overlap"
)
@pytest.mark.world(min_size=2, needs="stream_order")
@pytest.mark.parametrize("passes_event", [False, True], ids=["default", "with_event"])
def test_an_event_lets_the_first_gather_overlap_earlier_work(world, passes_event):
    model = Stack(depth=1).to(world.device)
    unit, batch = fully_shard(model.blocks[0], mesh=world.mesh()), model.example().to(world.device)
    backward(model, batch)
    if passes_event:
        unit.set_post_optim_event(world.backend.current_stream().record_event())

    operations = operations_of(world, lambda: backward(model, batch))

    assert named(operations, "allgather")[0].can_overlap(named(operations, "mm")[0]) == passes_event


@pytest.mark.covers(
    "test_fully_shard_overlap.py::TestFullyShardPerParamMeshOverlap::test_fully_shard_per_param_mesh_training_overlap",
    "test_fully_shard_overlap.py::TestFullyShardPerParamMeshOverlap::test_fully_shard_per_param_mesh_no_grad_input_overlap",
)
@feature("ShardPlacementResult")
@pytest.mark.world(size=4, needs=["stream_order", "coalesced_gather"])
@pytest.mark.parametrize("detaches", [False, True], ids=["during_backward", "at_the_end"])
def test_a_units_second_reduction_does_not_wait_for_its_first(world, detaches):
    model = Mixtures(depth=3, detaches=detaches)
    shard_experts_apart(world, model)
    batch = model.example().to(world.device)

    operations = operations_of(world, lambda: backward(model, batch))

    # Only the first of a unit's two reductions waits for a buffer, so they alternate.
    reductions = named(operations, "_reduce_scatter_base_")
    copy_ins = [
        [o for o in operations[: operations.index(r)] if o.stream == 0][-1] for r in reductions
    ]
    free = [
        first.can_overlap(copy_in) for first, copy_in in zip(reductions, copy_ins[1:], strict=False)
    ]
    assert sum(free) == 3


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group"
)
@feature("set_custom_all_gather")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [False, 2])
def test_slow_collectives_change_nothing_however_units_reshard(world, reshard):
    def shard(model, mesh):
        shard_blocks(model, mesh, reshard_after_forward=reshard)
        comms.before_all_gather(model, lambda *_: delay(world))
        comms.before_reduce_scatter(model, lambda *_: delay(world))

    run_ahead(world, Stack, shard, after_step=lambda _: delay(world))


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_train_parity_multi_group"
)
@feature("set_custom_all_gather")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
@pytest.mark.parametrize("delayed", ["forward", "all_gather", "reduce_scatter", "optimizer", "all"])
@pytest.mark.parametrize(
    "root", ["eager", pytest.param("compiled", marks=pytest.mark.world(needs="compile"))]
)
def test_each_delay_changes_nothing_however_units_reshard(world, reshard, delayed, root):
    def shard(model, mesh):
        shard_blocks(model, mesh, reshard_after_forward=reshard)
        delay_collectives(world, model, delayed)
        if root == "compiled":
            model.compile(backend="aot_eager")

    run_ahead(world, partial(Stack, depth=2), shard, delayed_step(world, delayed))
