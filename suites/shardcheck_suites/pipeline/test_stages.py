"""What passes between stages, how a batch is split, and models that are cut by tracing."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining.microbatch import (
    TensorChunkSpec,
    merge_chunks,
    split_args_kwargs_into_chunks,
)
from torch.nn import functional

from shardcheck import assert_gradients_match, assert_matches, check_parity
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.pipelines import Pipeline, cut, stages_per_rank
from shardcheck_suites.support.releases import known_bug, option
from shardcheck_suites.support.training import ShardSGD

pytestmark = pytest.mark.world(needs="send_recv")


class Relay(nn.Module):
    """Passes on two activations and an integer tensor, and uses its weight twice."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, skip=None, count=None, *, gain):
        count = torch.ones_like(x, dtype=torch.long) if count is None else count + 1
        y = self.layer(self.layer(x).tanh()) * gain + (0 if skip is None else skip / count)
        return y, x * y, count


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("schedule", ["Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"])
def test_several_tensors_cross_and_every_stage_gets_the_keywords(world, schedule):
    def loss_of(outputs, target):
        return functional.mse_loss(outputs[0] + outputs[1], target)

    def loss(model, batch):
        values = batch[:1]
        for layer in model:
            values = layer(*values, gain=batch[2])
        return loss_of(values, batch[1])

    def shard(model, mesh):
        parts = {number: part[0] for number, part in cut(model, schedule, mesh, 4).items()}
        return Pipeline(parts, schedule, mesh, world.device, 4, loss_of)

    check_parity(
        world,
        lambda: nn.Sequential(*(Relay() for _ in range(4))),
        lambda index: tuple(torch.rand(3, 8, 4)),
        loss,
        shard,
        data_parallel=(),
        run=lambda pipeline, batch: pipeline.step(batch[:2], gain=batch[2]),
        optimizer=ShardSGD,
        steps=2,
    )


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize(
    "declares", [pytest.param(False, marks=pytest.mark.smoke), True], ids=["inferred", "declared"]
)
def test_shapes_are_inferred_or_declared(world, declares):
    reference = copy.deepcopy(model := nn.Sequential(MLP(3, 4, 5), MLP(5, 4, 2)))
    x, y = torch.randn(4, 3), torch.randn(4, 2)
    functional.mse_loss(reference(x), y).backward()
    examples = [torch.ones(2, n, device=world.device, requires_grad=n != 3) for n in (3, 5, 2)]
    declared = dict(zip(("input_args", "output_args"), examples[world.rank :], strict=False))
    own = model[world.rank].to(world.device)
    stage = pipelining.PipelineStage(
        own, world.rank, 2, world.device, **declared if declares else {}
    )
    schedule = pipelining.ScheduleGPipe(stage, 2, functional.mse_loss)

    schedule.step(*[x.to(world.device)] * stage.is_first, target=y.to(world.device))

    assert (stage.is_first, stage.is_last) == (world.rank == 0, world.rank == 1)
    assert_gradients_match(own, reference[world.rank])


@pytest.mark.world(min_size=2)
@known_bug("inferred-statistics")
@pytest.mark.parametrize("schedule", ["GPipe", "LoopedBFS"])
def test_inferring_shapes_leaves_no_trace_in_the_buffers(world, schedule):
    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(4))).to(world.device)
    parts = cut(model, schedule, world.mesh(), 2 * stages_per_rank(schedule))
    pipeline = Pipeline(parts, schedule, world.mesh(), world.device, 2, functional.mse_loss)
    pipeline.step(torch.randn(2, 8, 3).to(world.device))
    assert [int(n) for name, n in model.named_buffers() if "tracked" in name] == [2, 2]


@pytest.mark.world(min_size=2)
@option(pipelining.ScheduleGPipe.step, "loss_kwargs")
@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "Interleaved1F1B"])
def test_the_loss_gets_its_keywords_and_the_outputs_can_be_dropped(world, schedule):
    reference = copy.deepcopy(model := nn.Sequential(*(MLP() for _ in range(4))))
    parts = cut(model.to(world.device), schedule, world.mesh(), 2 * stages_per_rank(schedule))
    pipeline = Pipeline(parts, schedule, world.mesh(), world.device, 2, functional.mse_loss)
    (x, y), losses = (batch := torch.randn(2, 4, 5)), []
    options = {"loss_kwargs": {"reduction": "sum"}, "return_outputs": False}
    assert pipeline.step(batch.to(world.device), losses=losses, **options) is None
    if pipeline.is_last:
        assert_matches(sum(losses), (reference(x) - y).square().sum())


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "LoopedBFS"])
def test_every_send_is_waited_for_before_the_step_ends(world, schedule):
    model = nn.Sequential(*(MLP() for _ in range(4))).to(world.device)
    parts = cut(model, schedule, world.mesh(), 2 * stages_per_rank(schedule))
    pipeline = Pipeline(parts, schedule, world.mesh(), world.device, 4, functional.mse_loss)
    pipeline.step(batch := torch.randn(2, 4, 5).to(world.device))
    with internals.unwaited_transfers() as (issued, pending):
        pipeline.step(batch)
    assert issued and not pending


@pytest.mark.world(size=[2, 3])
def test_a_traced_model_is_cut_at_its_split_points(world, request):
    if world.size > 2 and world.backend.has("stream_order"):
        request.applymarker(known_bug("warm-up-race", raises=None))

    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = MLP(), MLP(), MLP(buffer=True)

        def forward(self, x):
            return self.c(self.b(self.a(x)).sin())

    reference, (x, y) = copy.deepcopy(model := Chain()), torch.randn(2, 6, 5)
    functional.mse_loss(reference(x), y).backward()
    points = {"a": pipelining.SplitPoint.END, "c": pipelining.SplitPoint.BEGINNING}
    points = dict(list(points.items())[: world.size - 1])
    pipe = pipelining.pipeline(model, (x[:2],), split_spec=points)
    stage = pipe.build_stage(world.rank, world.device)
    schedule = pipelining.ScheduleGPipe(stage, 3, functional.mse_loss)

    schedule.step(*[x.to(world.device)] * stage.is_first, target=y.to(world.device))

    own = dict(stage.submod.named_parameters())
    assert (pipe.num_stages, {name[0] for name in own}) == (
        world.size,
        {*{2: ["a", "bc"], 3: "abc"}[world.size][world.rank]},
    )
    for name, parameter in own.items():
        assert_matches(parameter.grad, reference.get_parameter(name).grad, name)


def test_a_batch_is_split_along_the_named_dimensions_and_merged_again(world):
    x, y = torch.randn(5, 2, device=world.device), torch.randn(2, 6, device=world.device)
    specs = TensorChunkSpec.from_tuple((0,)), TensorChunkSpec.from_dict({"y": 1})
    args, kwargs = split_args_kwargs_into_chunks((x,), {"y": y}, 3, *specs)
    assert [len(chunk) for (chunk,) in args] == [2, 2, 1]
    assert [chunk["y"].tolist() for chunk in kwargs] == [part.tolist() for part in y.chunk(3, 1)]
    assert merge_chunks(args, None)[0].equal(x)
    assert merge_chunks(kwargs, specs[1])["y"].equal(y)


def test_what_is_no_tensor_goes_to_every_microbatch(world):
    x = torch.arange(4, device=world.device)
    args, kwargs = split_args_kwargs_into_chunks((x, "text"), {"flag": True}, 2)
    assert [(chunk.tolist(), text) for chunk, text in args] == [([0, 1], "text"), ([2, 3], "text")]
    assert kwargs == [{"flag": True}] * 2


@pytest.mark.world(min_size=2)
def test_a_stage_beyond_the_last_is_refused(world):
    with pytest.raises(ValueError, match="out of range"):
        pipelining.PipelineStage(MLP(), 2, 2, world.device)
    with pytest.raises(RuntimeError, match="cannot be larger than number of stages"):
        pipelining.PipelineStage(MLP(), 0, 1, world.device)
