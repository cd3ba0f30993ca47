import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from shardcheck import assert_matches, check_parity, record_collectives
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.pipelines import (
    LOOPED,
    ONE_STAGE,
    SCHEDULES,
    SPLITTING,
    V_SHAPED,
    Pipeline,
    cut,
    stages_per_rank,
)
from shardcheck_suites.support.releases import known_bug, option
from shardcheck_suites.support.training import BF16, ShardSGD

pytestmark = pytest.mark.world(needs="send_recv")


def each(names=SCHEDULES, **marks):
    def parameter(name):
        is_absent = not hasattr(pipelining, f"Schedule{name}")
        absent = pytest.mark.skipif(is_absent, reason=f"this torch has no Schedule{name}")
        return pytest.param(name, marks=[absent, *marks.get(name, [])])

    return pytest.mark.parametrize("schedule", list(map(parameter, names)))


def layers(stages):
    """Each is of another width, so that no stage can take another's tensor."""
    return nn.Sequential(*(MLP(3 + n, 4, 4 + n) for n in range(stages)))


def example(stages, microbatches):
    return torch.randn(2 * microbatches, 3), torch.randn(2 * microbatches, 3 + stages)


def build(world, model, schedule, microbatches, line=None, wrap=lambda part: part, **options):
    line = line or world.mesh()
    parts = {n: wrap(part) for n, part in cut(model, schedule, line, len(model)).items()}
    return Pipeline(
        parts, schedule, line, world.device, microbatches, functional.mse_loss, **options
    )


def check(
    world,
    schedule,
    microbatches,
    pp=None,
    per_rank=None,
    wrap=None,
    change=None,
    options=None,
    **more,
):
    __tracebackhide__ = True
    stages = (pp or world.size) * (per_rank or stages_per_rank(schedule))

    def model():
        built = layers(stages)
        if change:
            change(built)
        return built

    def shard(model, mesh):
        wrapping = partial(wrap, mesh=mesh["dp"]) if wrap else lambda part: part
        return build(world, model, schedule, microbatches, mesh["pp"], wrapping, **options or {})

    return check_parity(
        world,
        model,
        lambda index: example(stages, microbatches),
        lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
        shard,
        mesh={"pp": pp or world.size, "dp": -1},
        data_parallel="dp",
        run=lambda pipeline, batch: pipeline.step(batch),
        **{"optimizer": ShardSGD, "steps": 2, "round_trip": False} | more,
    )


@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize("rounds", [1, 2])
@each(**{"1F1B": [pytest.mark.smoke], "ZBVZeroBubble": [pytest.mark.smoke]})
def test_it_trains_as_one_process_does(world, schedule, rounds):
    check(world, schedule, rounds * world.size * stages_per_rank(schedule))


@pytest.mark.world(size=3)
@each()
def test_microbatches_need_not_be_a_multiple_of_the_ranks(world, schedule):
    check(world, schedule, 8, steps=1)


@each([*LOOPED, "ZBVZeroBubble"])
def test_fewer_microbatches_than_stages(world, schedule):
    check(world, schedule, 2, steps=1)


@each(LOOPED)
def test_three_stages_on_each_rank(world, schedule):
    check(world, schedule, 4, per_rank=3)


@each()
def test_gradients_are_summed_if_they_are_not_scaled(world, schedule):
    check(world, schedule, 4, options={"scale_grads": False}, divide_by=1 / 4, steps=1)


@each()
def test_a_stage_may_be_partly_frozen(world, schedule):
    def freeze(model):
        model[0].up.requires_grad_(False)
        model[-1].down.bias.requires_grad_(False)

    check(world, schedule, 4, change=freeze)


@pytest.mark.world(min_size=2)
@each(**{name: [known_bug("frozen-first-stage", raises=None)] for name in SPLITTING})
def test_the_first_stage_may_be_frozen_whole(world, schedule):
    check(world, schedule, 4, change=lambda model: model[0].requires_grad_(False), steps=1)


@pytest.mark.world(min_size=2)
@option(pipelining.ScheduleLoopedBFS, "defer_pp_recv")
@each(
    [*LOOPED, *V_SHAPED],
    **{name: [known_bug("deferred-receives", raises=None)] for name in SPLITTING[:2]},
)
def test_receives_can_be_put_off_until_they_are_needed(world, schedule):
    check(world, schedule, 4, options={"defer_pp_recv": True}, steps=1)


@pytest.mark.world(size=4)
@each(["1F1B", "Interleaved1F1B"], Interleaved1F1B=[known_bug("interleaved-ddp", RuntimeError)])
def test_under_ddp_each_stage_is_reduced_once_a_step(world, schedule):
    def wrap(part, mesh):
        return DistributedDataParallel(part, process_group=mesh.get_group())

    trace = check(world, schedule, 4, pp=2, wrap=wrap).traces[-1]
    assert len(trace.of("all_reduce")) == stages_per_rank(schedule)


def with_fsdp2(part, mesh, **options):
    for layer in part:
        fully_shard(layer.up, mesh=mesh, **options)
    return fully_shard(part, mesh=mesh, **options)


@pytest.mark.world(size=4)
@each(Interleaved1F1B=[pytest.mark.smoke])
def test_under_fsdp2_each_unit_is_reduced_once_a_step(world, schedule):
    wrap = partial(with_fsdp2, reshard_after_forward=False)
    trace = check(world, schedule, 4, pp=2, wrap=wrap).traces[-1]
    assert (
        len(trace.of("reduce_scatter"))
        == len(trace.of("all_gather"))
        == 2 * stages_per_rank(schedule)
    )


@pytest.mark.world(size=4)
@each(**{name: [known_bug("split-backward-resharded")] for name in SPLITTING})
def test_under_fsdp2_that_reshards_after_forward(world, schedule):
    check(world, schedule, 4, pp=2, wrap=partial(with_fsdp2, reshard_after_forward=True), steps=1)


@pytest.mark.world(size=4, needs="bf16")
@each(["1F1B", "InterleavedZeroBubble"])
def test_under_fsdp2_in_half_precision(world, schedule):
    policy = replace(BF16, output_dtype=torch.float32)
    wrap = partial(fully_shard, reshard_after_forward=False, mp_policy=policy)
    check(world, schedule, 4, pp=2, wrap=wrap)


FORWARD_ONLY = {name: [known_bug("v-schedule-forward")] for name in V_SHAPED}


@pytest.mark.world(min_size=2)
@each(**FORWARD_ONLY)
def test_the_last_stage_has_the_output_and_each_microbatchs_loss(world, schedule):
    stages = 2 * stages_per_rank(schedule)
    reference = copy.deepcopy(model := layers(stages))
    pipeline = build(world, model.to(world.device), schedule, 4)
    for method in ("step", "eval", "step"):
        if not hasattr(pipeline.schedule, method):
            continue
        (x, y), losses = example(stages, 4), [torch.ones(1)]
        model.zero_grad()
        output = pipeline.step((x.to(world.device), y.to(world.device)), method, losses=losses)
        assert all((p.grad is None) == (method == "eval") for p in model.parameters())
        if pipeline.is_last:
            assert_matches(output, reference(x))
            assert_matches(torch.stack(losses), (reference(x) - y).square().view(4, -1).mean(1))
        else:
            assert output is None


@pytest.mark.world(min_size=2)
@each(**FORWARD_ONLY)
def test_with_no_loss_it_only_runs_forward(world, schedule):
    stages, line = 2 * stages_per_rank(schedule), world.mesh()
    reference, x = copy.deepcopy(model := layers(stages)), example(stages, 4)[0]
    parts = cut(model.to(world.device), schedule, line, stages)
    pipeline = Pipeline(parts, schedule, line, world.device, 4, None)
    with torch.no_grad():
        output = pipeline.step((x.to(world.device), None))
    if pipeline.is_last:
        assert_matches(output, reference(x))


def order_of_work(world, schedule, microbatches):
    """`F` or `B`, and the stage, for each pass on this rank."""
    stages, events = world.size * stages_per_rank(schedule), []
    pipeline = build(world, layers(stages).to(world.device), schedule, microbatches)
    batch = [tensor.to(world.device) for tensor in example(stages, microbatches)]
    pipeline.step(batch)

    def note(number, module, args, output):
        events.append(("F", number))
        output.register_hook(lambda _: events.append(("B", number)))

    for stage in pipeline.stages:
        stage.submod.register_forward_hook(partial(note, stage.stage_index))
    with record_collectives() as trace:
        pipeline.step(batch)
    return events, trace


@pytest.mark.world(size=4)
@pytest.mark.parametrize("schedule", ONE_STAGE)
def test_one_stage_works_in_the_published_order(world, schedule):
    events, trace = order_of_work(world, schedule, 6)
    ahead = 6 if schedule == "GPipe" else 4 - world.rank
    assert "".join(kind for kind, _ in events) == "F" * ahead + "BF" * (6 - ahead) + "B" * ahead
    assert len(trace.of("send")) == len(trace.of("recv")) == 6 * (1 if world.rank in (0, 3) else 2)


@pytest.mark.world(min_size=2)
def test_breadth_first_finishes_a_stage_before_the_next(world):
    near, far = world.rank, world.rank + 2
    passes = [("F", near), ("F", far), ("B", far), ("B", near)]
    assert order_of_work(world, "LoopedBFS", 4)[0] == [each for each in passes for _ in range(4)]


@pytest.mark.world(min_size=2)
def test_interleaving_warms_up_and_then_alternates(world):
    events, ahead = order_of_work(world, "Interleaved1F1B", 6)[0], 5 - 2 * world.rank
    assert "".join(kind for kind, _ in events) == "F" * ahead + "BF" * (12 - ahead) + "B" * ahead
    assert [n // 2 for kind, n in events if kind == "F"] == [0, 0, 1, 1] * 3
    assert [n // 2 for kind, n in events if kind == "B"] == [1, 1, 0, 0] * 3


@pytest.mark.world(min_size=2)
@each(SPLITTING)
def test_a_split_backward_puts_off_the_gradients_of_weights(world, schedule):
    model, events = layers(4).to(world.device), []
    pipeline = build(world, model, schedule, 4)
    pipeline.step(batch := [tensor.to(world.device) for tensor in example(4, 4)])
    for stage in pipeline.stages:
        for name in ("backward_one_chunk", "backward_weight_one_chunk"):
            setattr(stage, name, partial(noting, events, stage.stage_index, getattr(stage, name)))
    pipeline.step(batch)

    inputs, weights = ([e[1:] for e in events if e[0] == kind] for kind in ("input", "weights"))
    assert sorted(inputs) == sorted(weights) != []
    assert len(events) - len(weights) == 8 and events[-1][0] == "weights"


def noting(events, stage, backward, microbatch, *args, **options):
    kind = {True: "both", False: "input", None: "weights"}[options.get("full_backward")]
    events.append((kind, stage, microbatch))
    return backward(microbatch, *args, **options)


def test_a_schedule_is_found_by_its_name(world):
    assert pipelining.schedules.get_schedule_class("loopedbfs") is pipelining.ScheduleLoopedBFS
    with pytest.raises(ValueError, match="Unknown schedule name"):
        pipelining.schedules.get_schedule_class("Other")


@pytest.mark.world(min_size=2)
def test_what_a_schedule_cannot_run_is_refused(world):
    with pytest.raises(ValueError, match="greater than or equal to the number of stages"):
        build(world, layers(2), "1F1B", 1)
    with pytest.raises(ValueError, match="multiple of the number of rounds"):
        build(world, layers(4), "Interleaved1F1B", 5)
