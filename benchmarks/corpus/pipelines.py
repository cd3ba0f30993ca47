"""Pipelines, and recomputation."""

import torch
import torch.distributed as dist
from parts import (
    CLIPPING,
    LOST,
    check,
    check_along,
    clip,
    gradients,
    layers,
    reduce,
    squares,
    stack,
    summed,
)
from reports import report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleLoopedBFS
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def schedule(world, mesh, *parts):
    line = mesh["pp"]
    stages = [
        PipelineStage(
            part,
            2 * turn + line.get_local_rank(),
            2 * len(parts),
            world.device,
            group=line.get_group(),
        )
        for turn, part in enumerate(parts)
    ]
    if len(parts) > 1:
        return ScheduleLoopedBFS(stages, 2, F.mse_loss)
    return ScheduleGPipe(stages[0], 2, F.mse_loss)


def step(schedule, batch):
    is_first = dist.get_rank() < dist.get_world_size() // 2
    schedule.step(batch[0]) if is_first else schedule.step(target=batch[1])


def tied():
    model = layers(
        embed=nn.Embedding(6, 4), a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=nn.Linear(4, 6, False)
    )
    model.head.weight = model.embed.weight
    model.embed.weight.is_embedding = True
    return model


def tokens(index):
    return torch.randint(6, (4,)), torch.randn(4, 6)


def half(model, mesh):
    return model[2:] if mesh["pp"].get_local_rank() else model[:2]


@report("NVIDIA/Megatron-LM/issues/656", r"(embed|head)\.weight", "tied")
def tied_weights_drift_apart(world, faulty):
    def shard(model, mesh):
        return model.embed.weight, schedule(world, mesh, half(model, mesh))

    def run(parallel, batch):
        step(parallel[1], batch)
        reduce([] if faulty else parallel[:1])

    check_along("pp", world, shard, model=tied, batch=tokens, run=run)


@report("NVIDIA/Megatron-LM/issues/844", r"(embed|head)\.weight", "tied", ranks=4)
def tied_gradients_are_summed_after_their_scatter(world, faulty):
    def shard(model, mesh):
        part = half(model, mesh)
        return schedule(world, mesh, part), part, model.embed.weight, mesh

    def run(parallel, batch):
        stages, part, shared, mesh = parallel
        step(stages, batch)
        line, data = mesh.get_group("pp"), mesh.get_group("dp")
        owner = 1 - mesh["pp"].get_local_rank()  # It lies at opposite ends of the stages' buffers.
        reduce([] if faulty else [shared], group=line)
        mean = summed(shared.grad, data) / 2
        shared.grad = mean if mesh["dp"].get_local_rank() == owner else shared.grad
        reduce([shared] if faulty else [], group=line)
        dist.broadcast(shared.grad, group=data, group_src=owner)
        reduce((p for p in part.parameters() if p is not shared), 2, data)

    check(world, shard, tied, tokens, mesh={"pp": 2, "dp": 2}, data_parallel="dp", run=run)


@report(
    "NVIDIA/Megatron-LM/issues/4641", r"updated (embed|head)\.weight", "optimizer|learning rate"
)
def tied_copy_goes_to_another_optimizer(world, faulty):
    def shard(model, mesh):
        shared = model.embed.weight
        if world.rank:
            shared = model.head.weight = nn.Parameter(shared.detach().clone())
            shared.is_embedding = not faulty
        return shared, schedule(world, mesh, half(model, mesh))

    def run(parallel, batch):
        step(parallel[1], batch)
        reduce(parallel[:1])

    def optimizers(parameters):
        groups = {}
        for each in parameters:
            kind = torch.optim.AdamW if getattr(each, "is_embedding", False) else torch.optim.SGD
            groups.setdefault(kind, []).append(each)
        return tuple(kind(group, lr=0.01) for kind, group in groups.items())

    check_along("pp", world, shard, model=tied, batch=tokens, run=run, optimizer=optimizers)


@report("NVIDIA/Megatron-LM/issues/1584", r"\b[bd]\.up\.", LOST)
def virtual_stages_get_a_wrong_offset(world, faulty):
    def shard(model, mesh):
        offset = max(world.rank - 1, 0) if faulty else world.rank
        return schedule(world, mesh, model[offset], model[offset + 2])

    check_along("pp", world, shard, model=stack, run=step)


@report("huggingface/transformers/pull/24381", r"\b[cd]\.up\.", LOST)
def every_stage_loads_the_first_layers(world, faulty):
    def shard(model, mesh):
        part, offset = half(model, mesh), 0 if faulty else 2 * world.rank
        for number, layer in enumerate(part):
            layer.load_state_dict(model[number + offset].state_dict())
        return schedule(world, mesh, part)

    check_along("pp", world, shard, model=stack, run=step)


@report("pytorch/torchtitan/issues/596", *CLIPPING)
def each_stage_clips_by_its_own_norm(world, faulty):
    def before_step(model):
        total = squares(gradients(model))
        return clip(gradients(model), total if faulty else summed(total))

    def shard(model, mesh):
        return schedule(world, mesh, half(model, mesh))

    check_along("pp", world, shard, model=stack, run=step, before_step=before_step)


@report("NVIDIA/Megatron-LM/pull/290", r"(input|output) 0 of b\b")
def recomputed_layers_all_get_the_first_input(world, faulty):
    def shard(model, mesh):
        def through(first, second, x):
            hidden = first(x)
            return second(x if faulty else hidden)

        def forward(x):
            for start in (0, 2):
                x = checkpoint(through, model[start], model[start + 1], x, use_reentrant=False)
            return x

        model.forward = forward
        fully_shard(model, mesh=mesh)

    check(world, shard, stack)
