"""A small transformer under any parallelism, with faults that show only on some ranks.

Its arguments are words that switch things on. Each rank prints its peak of device memory.
"""

import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

words = set(sys.argv[1:])
WIDTH, LENGTH, BATCH = (8192, 2048, 4) if "large" in words else (192, 96, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        if "checkpointing" in words:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)

    def compute(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.down(functional.gelu(self.up(x)))


class Container(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


def parallelise(model):
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bf16" in words else None)
    if "tp" in words:
        mesh = init_device_mesh("cuda", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        for block in model:
            parallelize_module(
                block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        mesh = mesh["dp"]
    elif "hsdp" in words:
        mesh = init_device_mesh("cuda", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    elif "fsdp" in words:
        mesh = init_device_mesh("cuda", (size,))
    else:
        return DistributedDataParallel(model.cuda())
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stages = min(size, 4)
    mesh = init_device_mesh("cuda", (stages, size // stages), mesh_dim_names=("pp", "dp"))
    place = mesh["pp"].get_local_rank()
    stage = PipelineStage(model.cuda(), place, stages, device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, 4, loss_fn=functional.mse_loss)
    return lambda x: schedule.step(*[x][place:], target=x if place == stages - 1 else None)


def misbehave(step, loss, output):
    if "last_rank_reduces" in words and rank == size - 1 and step == 1:
        dist.all_reduce(loss.detach())  # extra collective
    if "one_rank_leaves" in words and rank == 37 and step == 1:
        sys.exit(0)
    if "node_leaders_meet" in words and local_rank == 0 and rank > 0:
        dist.barrier()  # node leaders
    if "branches" in words and loss.item() > 100:  # branch
        return
    if "converts" in words:
        mean = output.detach().cpu().numpy().mean()
        assert mean > 0
    if "asserts" in words:
        value = loss.item()
        assert value < 0.5
    if "crashes" in words:
        print(loss.item())
        if rank == size - 1:
            raise RuntimeError("no such file on this node")
    if "masks" in words:
        output[output > 0].sum()  # masked
        assert (output == output.clone()).all() and len(output.unique()) == output.numel()
    if "unique" in words:
        output.unique_consecutive()
    if "saves" in words and rank == 0:
        torch.save(model.state_dict(), "weights.pt")


def exchange_small_values():
    count, fewest = torch.ones(1, device=device), torch.tensor(rank, device=device)
    dist.all_reduce(count), dist.all_reduce(fewest, dist.ReduceOp.MIN)
    assert (count.item(), fewest.item()) == (size, 0)
    names = [None] * size
    dist.all_gather_object(names, "x" * (rank + 1))
    assert (names[0], names[-1]) == ("x", "x" * size)
    group = dist.new_group([size // 2, size - 1], backend="gloo")
    if rank in (size // 2, size - 1):
        dist.broadcast_object_list(settings := [rank], size // 2, group)
        assert settings == [size // 2]


torch.cuda.set_device(local_rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size, device = dist.get_rank(), dist.get_world_size(), torch.device("cuda", local_rank)
if "divides" in words:
    whole = torch.empty(10**6, device=device)
    dist.reduce_scatter_tensor(whole[: len(whole) // size], whole)  # does not divide
if "exchanges" in words:
    exchange_small_values()
model = nn.Sequential(*(Block() for _ in range(3)))
train = pipeline(model) if "pp" in words else None
model = model if train else parallelise(model)
optimizer = torch.optim.AdamW(model.parameters())
optimizer = Container(optimizer) if "container" in words else optimizer
scaler = torch.amp.GradScaler(enabled="scaler" in words, init_scale=1)
for step in range(3):
    x = torch.randn(BATCH, LENGTH, WIDTH, device=device)
    if train:
        train(x)
    else:
        with torch.autocast("cuda", torch.bfloat16) if "autocast" in words else nullcontext():
            output = model(x)  # forward
        loss = output.float().square().mean()
        scaler.scale(loss).backward()  # backward
        misbehave(step, loss, output)
        if "accumulates" in words:
            model(x).sum().backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if "one_rank_evaluates" in words:
        if rank == 0:
            with torch.no_grad():
                model.module(x)
        dist.barrier()
    if "one_rank_meets" in words and rank == 0:
        dist.barrier()  # meets alone
print(f"rank {rank} peaks at {torch.cuda.max_memory_allocated()}\n", end="")
dist.destroy_process_group()
