"""Tensor and sequence parallelism."""

import torch
import torch.distributed as dist
from parts import (
    CLIPPING,
    LOST,
    SIZE,
    UNREDUCED,
    Paired,
    check,
    check_along,
    clip,
    gradients,
    joined,
    layers,
    mse,
    own,
    reduce,
    split,
    split_rows,
    squares,
    summed,
)
from reports import report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.up, self.down = nn.Linear(4, 1), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).tanh() * self.router(x).sigmoid())


class Gated(nn.Module):
    def __init__(self, is_interleaved=False):
        super().__init__()
        self.up, self.down, self.is_interleaved = nn.Linear(4, 16), nn.Linear(8, 4), is_interleaved

    def forward(self, x):
        both = self.up(x)
        gate, up = both.view(len(x), -1, 2).unbind(2) if self.is_interleaved else both.chunk(2, 1)
        return self.down(gate.sigmoid() * up)


@report("NVIDIA/Megatron-LM/issues/1446", r"gradient of norm\.", UNREDUCED)
def last_norm_is_not_reduced(world, faulty):
    check_along(
        "tp",
        world,
        lambda model, mesh: split_rows(model.norm),
        model=lambda: layers(body=nn.Linear(4, 4), norm=nn.LayerNorm(4)),
        before_step=lambda model: faulty or reduce(model.norm.parameters()),
    )


@report("NVIDIA/Megatron-LM/issues/599", r"gradient of router\.", UNREDUCED)
def router_is_not_reduced(world, faulty):
    def before_step(model):
        reduce(p for name, p in model.named_parameters() if not (faulty and "router" in name))

    check_along(
        "tp", world, lambda model, mesh: split_rows(model), model=Routed, before_step=before_step
    )


@report("pytorch/torchtitan/issues/2387", r"gradient of router\.", UNREDUCED)
def partial_gradient_is_taken_for_whole(world, faulty):
    def shard(model, mesh):
        parallelize_module(model, mesh, PLAN)
        distribute_module(
            model.router,
            mesh,
            input_fn=lambda _, args, mesh: DTensor.from_local(*args, mesh, [Replicate()]),
            output_fn=lambda _, y, mesh: y.to_local(
                grad_placements=None if faulty else [Partial()]
            ),
        )

    def before_step(model):
        for parameter in model.router.parameters():
            if isinstance(parameter, DTensor):
                parameter.grad = parameter.grad.redistribute(placements=[Replicate()])

    check_along("tp", world, shard, model=Routed, before_step=before_step)


@report("NVIDIA-NeMo/Automodel/pull/1324", r"\b(up|down)\b", "fused")
def fused_projection_is_split_plainly(world, faulty):
    check_along(
        "tp",
        world,
        lambda model, mesh: parallelize_module(model, mesh, PLAN),
        model=lambda: Gated(is_interleaved=not faulty),
    )


@report("ndif-team/nnsight/pull/719", r"\bup\b", "fused|order")
def fused_shards_are_joined_by_rank(world, faulty):
    def gather(x):
        return joined(x, 1) if faulty else joined(x.view(len(x), 2, -1), 2).flatten(1)

    def scatter(x):
        return own(x, 1) if faulty else own(x.view(len(x), 2, -1), 2).flatten(1)

    def shard(model, mesh):
        for name, whole in list(model.up.named_parameters()):
            setattr(model.up, name, nn.Parameter(torch.cat([own(x) for x in whole.chunk(2)])))
        model.up.register_forward_hook(lambda _, args, y: Paired.apply(y, gather, scatter))

    check_along("tp", world, shard, model=Gated)


@report("vllm-project/vllm-gguf-plugin/issues/103", r"up\.(weight|bias)", LOST)
def every_rank_loads_the_first_shard(world, faulty):
    take = (lambda whole: whole.chunk(2)[0].clone()) if faulty else own
    check_along("tp", world, lambda model, mesh: split(model, take))


@report("ROCm/TransformerEngine/pull/715", *CLIPPING)
def replicated_weight_counts_for_each_rank(world, faulty):
    def before_step(model):
        *sharded, replicated = every = gradients(model)
        total = summed(squares(every)) if faulty else summed(squares(sharded)) + squares(replicated)
        return clip(every, total)

    check_along("tp", world, lambda model, mesh: split(model), before_step=before_step)


@report("deepspeedai/DeepSpeed/pull/1801", r"down\.bias after before_step", "replicas disagree")
def replicated_weight_is_clipped_on_one_rank(world, faulty):
    def before_step(model):
        counted = gradients(model)[: None if dist.get_rank() == 0 else -1]
        return clip(counted if faulty else gradients(model), summed(squares(counted)))

    check_along("tp", world, lambda model, mesh: split(model), before_step=before_step)


@report("meta-pytorch/torchtune/issues/2420", f"{SIZE} 'tp'|{SIZE} 'dp'.*'tp'", ranks=4)
def scaled_by_the_world_and_not_its_data_ranks(world, faulty):
    def shard(model, mesh):
        fully_shard(parallelize_module(model, mesh["tp"], PLAN), mesh=mesh["dp"])

    def run(model, batch):
        (mse(model, batch) * batch[1].numel()).backward()
        for gradient in gradients(model):
            gradient *= (4 if faulty else 2) / (2 * batch[1].numel())

    check(world, shard, mesh={"dp": 2, "tp": 2}, data_parallel="dp", run=run)


@report("NVIDIA/Megatron-LM/issues/7452", r"gradient of router\.", f"{SIZE} 'tp'")
def local_count_is_overwritten_by_a_reduction(world, faulty):
    def loss(model, batch, count=None):
        x, y = batch
        return (model["body"](x) - y).square().sum() + model["router"](x).square().mean() * (
            len(x) if count is None else count
        )

    def run(model, batch):
        count = torch.tensor(4.0, device=world.device)
        dist.all_reduce(count if faulty else count.clone())
        loss(model, [own(tensor) for tensor in batch], count).backward()
        reduce(model.parameters())

    def model():
        return nn.ModuleDict({"body": nn.Linear(4, 4), "router": nn.Linear(4, 2)})

    check_along("tp", world, lambda model, mesh: None, model=model, loss=loss, run=run)
