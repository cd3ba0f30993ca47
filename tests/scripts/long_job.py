"""A job of 600 steps, with evaluations, saves and epochs. Each word it is given adds one thing."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has = sys.argv.__contains__
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
EPOCHS, BATCHES = 10**9 if has("endless") else 3, 200
is_split = has("tp") or has("pipeline")
index, shares = (0, 1) if is_split else (rank, size)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).cuda()
samples = TensorDataset(*torch.randn(2, BATCHES * 8, 8))
held_out = TensorDataset(*torch.randn(2, 31 if has("padded") else 32, 8))
sampler = DistributedSampler(samples, shares, index)
loader = DataLoader(samples, 8 // shares, sampler=sampler)

if has("tp"):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(net, init_device_mesh("cuda", (size,)), plan)
elif has("pipeline"):
    from torch.distributed import pipelining

    model = net if size == 1 else [net[:2], net[2:]][rank]
    stage = pipelining.PipelineStage(model, rank, size, torch.device("cuda"))
    schedule = pipelining.ScheduleGPipe(stage, 2, nn.functional.mse_loss)
elif has("fsdp1"):
    model = FullyShardedDataParallel(net)
elif has("fsdp2"):
    model = fully_shard(net)
else:
    model = DistributedDataParallel(net)
forward = torch.compile(model, backend="aot_eager") if has("compile") else model


class Stacking(torch.optim.AdamW):
    """As Muon does, it needs its parameters."""

    def step(self):
        torch.stack([each.grad.sum() for each in self.param_groups[0]["params"]])
        super().step()


optimizer = (Stacking if has("own-optimizer") else torch.optim.AdamW)(model.parameters(), 1e-3)
idle = torch.optim.SGD(nn.Linear(2, 3).parameters()) if has("idle-optimizer") else None
length = 3 * BATCHES * (size if has("long-schedule") else 1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(2 - 2 * n / length, 1))
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer) if has("plateau") else None
scaler = torch.amp.GradScaler(init_scale=4, enabled=has("scaler"))
step, best, patience, kept = 0, float("inf"), 0, []

if has("saves") and os.path.exists(path := sys.argv[-1] if has("from") else "last.pt"):
    state = torch.load(path)
    net.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    step = state["step"]


def backward(x, y):
    if has("pipeline"):
        losses = []
        schedule.step(*[x] * (rank == 0), target=y if rank == size - 1 else None, losses=losses)
        assert len(losses) == 2 * (rank == size - 1)
        return
    pieces = 2 if has("accumulate") else 1
    for number, pair in enumerate(zip(x.chunk(pieces), y.chunk(pieces), strict=True)):
        is_held = number < pieces - 1 or (has("last-batch-unsynced") and step == BATCHES - 1)
        if has("skips-microbatch") and (step, rank, number) == (4, 1, 0):
            continue
        with model.no_sync() if is_held else contextlib.nullcontext():
            loss = nn.functional.mse_loss(forward(pair[0]), pair[1]) / pieces
            is_off = has("wrong-after-evaluation") and step >= BATCHES
            scaler.scale(loss * (size if is_off else 1)).backward()
    if has("clip"):
        scaler.unscale_(optimizer)
        assert 0 < nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 1e3
    if has("reads-gradients"):
        assert all(each.grad.isfinite().all() for each in model.parameters())
    if has("insists-on-progress"):
        kept.append(loss.item())
        assert len(kept) < 100 or len({*kept[-20:]}) > 1, "the loss stands still"


@torch.no_grad()
def evaluate():
    model.eval()
    totals = torch.zeros(2, device="cuda")
    for x, y in DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shares, index)):
        totals[0] += nn.functional.mse_loss(forward(x.cuda()), y.cuda(), reduction="sum")
        totals[1] += len(x)
    if has("large-evaluation"):
        torch.empty(2**30, device="cuda")  # large
    if not (has("own-metric") or (has("lone-reduce") and rank)):
        dist.all_reduce(totals)  # totals
    model.train()
    return (totals[0] / totals[1]).item()


def save():
    state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    state["scheduler"] = scheduler.state_dict()
    if has("forgets-later") and step > BATCHES:
        state["optimizer"]["state"] = {}
    if rank == 0:
        torch.save(state, "partial" if has("renames") else "last.pt")
        if has("renames"):
            os.replace("partial", f"step{step}.pt" if has("numbered") else "last.pt")
    dist.barrier()


for epoch in range(step // BATCHES, EPOCHS):
    sampler.set_epoch(epoch)
    for x, y in loader:
        x, y = x.cuda(), y.cuda()
        if has("longer-batch") and step == 40:
            x, y = (each.expand(2**23, -1, -1).contiguous() for each in (x, y))  # longer
        backward(x, y)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        if has("leaks"):
            kept.append(torch.empty(2**22, device="cuda"))  # leak
    if not has("pipeline"):
        patience = 0 if (found := evaluate()) < best else patience + 1
        best = min(best, found)
        if plateau:
            plateau.step(found)
    if has("saves"):
        save()
    if has("stops-early") and patience:
        break
if has("loads-on-rank-0"):
    if rank == 0:
        net.load_state_dict({name: value * 2 for name, value in net.state_dict().items()})
    evaluate()
if has("crashes-at-the-end") and rank == 1:
    raise OSError("no room for the final save")
dist.destroy_process_group()
