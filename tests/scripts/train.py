"""A script for CUDA under many layouts. Each word that it is given changes one thing."""

import argparse
import contextlib
import copy
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

parser = argparse.ArgumentParser()
parser.add_argument("layout")
parser.add_argument("words", nargs="*")
parser.add_argument("--batch-size", type=int, help="for each rank; by default 8 in all")
parser.add_argument("--num-gpus", type=int)
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()
layout, has = options.layout, options.words.__contains__

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
assert options.num_gpus in (None, size)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
peers = min(size, 2) if layout in ("tp", "2d", "megatron", "pipeline") else 1
mesh = init_device_mesh("cuda", (size // peers, peers), mesh_dim_names=("dp", "tp"))
index, shares = mesh["dp"].get_local_rank(), mesh["dp"].size()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8, False)
        self.dropout = nn.Dropout(0.3 if has("dropout") else 0)
        self.enter = self.leave = lambda x: x
        nn.init.zeros_(self.up.bias)
        if has("statistics"):
            self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if has("statistics"):
            dist.all_reduce(mean := x.detach().mean((0, 1)) / size) if has("reduced") else None
            self.mean.lerp_(mean if has("reduced") else x.detach().mean((0, 1)), 0.5)
        if has("noise"):
            x = x + torch.randn_like(x)
        hidden = self.up(self.enter(self.norm(self.dropout(x)))).relu()
        return x + self.leave(self.down(hidden))


def gate(x):
    return nn.functional.dropout(x, 0.2) * x.sigmoid()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 8), nn.ModuleList([Block(), Block()])
        self.norm = nn.BatchNorm1d(6) if has("batch-norm") else nn.LayerNorm(8)
        self.head = nn.Linear(8, 11)
        if has("spectral"):
            nn.utils.spectral_norm(self.head)
        if has("synced"):
            self.norm = nn.SyncBatchNorm(6)

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        if has("two-views"):  # As multi-crop training stacks them.
            x = torch.cat([x, x.flip(1)])
        for block in self.blocks:
            how = {"use_reentrant": has("reentrant"), "preserve_rng_state": not has("new-masks")}
            x = checkpoint(block, x, **how) if has("checkpoint") else block(x)
        if has("two-views"):
            x = sum(x.chunk(2))
        if has("scripted"):
            x = torch.jit.script(gate)(x)
        logits = self.head(self.norm(x))
        if has("cancels"):  # Half precision keeps only a few bits of these.
            logits = logits + 24 * len(x) - 24 * len(x)
        return logits if labels is None else loss_of(logits, labels)


class Reduce(torch.autograd.Function):
    """In the forward or in the backward."""

    @staticmethod
    def forward(ctx, x, is_forward):
        ctx.is_forward, x = is_forward, x.clone()
        if is_forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not ctx.is_forward and not has("no-backward-reduce"):
            dist.all_reduce(gradient)
        return gradient, None


def loss_of(logits, labels):
    if has("detached-gather"):
        dist.all_gather(parts := [torch.empty_like(logits) for _ in range(size)], logits.detach())
        logits = torch.cat([*parts[:rank], logits, *parts[rank + 1 :]])
    if has("negatives"):
        return (logits[:, 0] @ logits[:, 1].T).log_softmax(1).diagonal().mean().neg()
    logits, labels = logits.flatten(0, 1).float(), labels.flatten()
    if has("own-mean"):
        picked = logits.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()
    if not (has("summed") or has("token-mean")):
        return nn.functional.cross_entropy(logits, labels)
    dist.all_reduce(count := (labels >= 0).sum())
    total = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return total if has("summed") else total * size / count


def slice_by_hand(block):
    for owner, name, dim in (
        (block.up, "weight", 0),
        (block.up, "bias", 0),
        (block.down, "weight", 1),
    ):
        setattr(owner, name, nn.Parameter(getattr(owner, name).chunk(size, dim)[rank].clone()))
    if has("own-slices"):  # As Megatron does, each rank initialises its slice by itself.
        nn.init.normal_(block.up.weight, generator=torch.Generator().manual_seed(rank))
    block.enter = lambda x: Reduce.apply(x, False)
    if not has("no-forward-reduce"):
        block.leave = lambda x: Reduce.apply(x, True)


def parallelise(net):
    if layout in ("tp", "2d"):
        from torch.distributed.tensor import parallel

        for block in net.blocks:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["tp"], plan)
    if layout in ("fsdp2", "2d"):
        policy = MixedPrecisionPolicy(torch.bfloat16 if has("bf16") and size > 1 else None)
        for module in (*net.blocks, *[net] * (not has("root-left-out"))):
            fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
            if has("factor") and size > 1:
                module.set_gradient_divide_factor(size * 2)
    elif layout == "fsdp1":
        device = torch.device("cuda", torch.cuda.current_device())
        return FullyShardedDataParallel(
            net,
            device_id=None if has("views") else device,
            use_orig_params=has("views"),
            sync_module_states=has("sync-states"),
        )
    elif layout == "ddp":
        with torch.cuda.stream(torch.cuda.Stream() if has("side-stream") else None):
            net = DistributedDataParallel(net, device_ids=[rank])
        if has("moved"):
            net.cpu().cuda()
        if has("compress"):
            net.register_comm_hook(None, fp16_compress_hook)
    elif layout == "megatron":
        for block in net.blocks:
            slice_by_hand(block)
    elif layout == "pipeline":
        layers = [net.embed, *net.blocks, net.norm, net.head]
        return nn.Sequential(*(layers if size == 1 else [layers[:2], layers[2:]][rank]))
    return net


if not has("unseeded"):
    torch.manual_seed(rank if has("seed-by-rank") else 0)
with torch.device("meta" if has("meta") else "cuda"):
    net = Net()
if has("too-large") and size == 1 and not net.head.weight.is_cpu:
    raise torch.OutOfMemoryError("the unsharded model does not fit")
if has("loads-on-rank-0") and rank == 0:
    nn.init.constant_(net.embed.weight, 0.5)
if has("on-device-zero"):
    dist.broadcast_object_list(state := [net.state_dict()])  # As torch.load with no map_location.
    net.load_state_dict(net.state_dict() if has("unread") else state[0])
if has("loads-in-a-thread"):  # As transformers does, in an order that varies.
    weights = list(net.parameters())[:: -1 if rank else 1]
    list(
        ThreadPoolExecutor(1).map(
            lambda each: each.data.copy_(each.detach().cpu().to(each.device)), weights
        )
    )
if has("half-weights"):
    net.bfloat16()
teacher = copy.deepcopy(net) if has("teacher") else None
if has("momentum"):
    teacher.requires_grad_(False)
early = list(net.parameters())
if has("trial"):
    net(torch.zeros(2, 6, dtype=torch.long, device="cuda"))
model = parallelise(net)
if has("masks-by-rank"):
    torch.manual_seed(rank)
if has("other-rate") and size > 1:
    net.blocks[1].dropout.p = 0.1
if has("eval-in-parallel") and size > 1:
    model.eval()
if has("meta"):
    model.to_empty(device="cuda")
    for module in () if has("unset") else model.modules():
        getattr(module, "reset_parameters", bool)()
parameters = early if has("early-optimizer") else list(model.parameters())
parameters = parameters[:-1] if has("forgotten") else parameters
parameters = parameters[:-1] if has("forgotten-in-parallel") and size > 1 else parameters
rate = 1e-2 * (size if has("scaled-rate") else 0 if has("no-rate") else 1)
rate /= 100 if has("half-weights") else 1
if has("by-hand"):
    optimizers = []
elif has("flat"):  # As DeepSpeed's ZeRO does, with its names.
    whole = torch.cat([parameter.detach().flatten() for parameter in parameters])
    length = -(-len(whole) // size)
    flat, start = nn.Parameter(whole[rank * length :][:length].clone()), -rank * length
    for parameter in parameters:
        first, last = max(start, 0), min(start + parameter.numel(), len(flat))
        parameter._dp_group, parameter._hp_mapping = dist.group.WORLD, None
        if first < last:
            parameter._hp_mapping = SimpleNamespace(
                lp_fragment_address=SimpleNamespace(start=first - start, numel=last - first),
                hp_fragment_address=SimpleNamespace(start=first),
                hp_fragment=flat[first:last],
            )
        start += parameter.numel()
    optimizers = [torch.optim.AdamW([flat], lr=rate)]
elif has("reduces-in-step"):

    class Reducing(torch.optim.AdamW):
        def step(self):
            for parameter in parameters:
                dist.all_reduce(parameter.grad)
                parameter.grad /= self.param_groups[0]["world_size"]
            super().step()
            for parameter in parameters if has("drifts") and size > 1 else ():
                parameter.data *= 0.9

    optimizers = [Reducing([{"params": parameters, "world_size": size}], lr=rate)]
elif has("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizers = [ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=rate)]
else:
    more = {"capturable": has("capturable"), "fused": has("scaler") or None}
    more["weight_decay"] = 0.01 * (size if has("scaled-decay") else 1)
    halves = [parameters[:3], parameters[3:]] if has("two-optimizers") else [parameters]
    optimizers = [torch.optim.AdamW(half, lr=rate, foreach=False, **more) for half in halves]
if has("dummy-step"):
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizers[0].step()
    optimizers[0].zero_grad()
scaler = torch.amp.GradScaler("cuda", 2.0**23, enabled=has("scaler"))
scheduler = optimizers and torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
if layout == "pipeline":
    from torch.distributed import pipelining

    stage = pipelining.PipelineStage(model, rank, size, torch.device("cuda"))
    schedule = pipelining.ScheduleGPipe(
        stage, 2, loss_of, scale_grads=not (has("unscaled") and size > 1)
    )

data = torch.randint(11, (2, 64, 6), generator=torch.Generator().manual_seed(1))
if has("ragged"):
    data[1, ::2, 1:] = -100
samples = TensorDataset(*data)
seed = rank if has("shuffle-by-rank") else size if has("shuffle-by-size") else 0
sampler = DistributedSampler(samples, shares, 0 if has("same-batch") else index, seed=seed)
loader = DataLoader(samples, options.batch_size or 8 // shares, sampler=sampler)


if has("no-sampler"):
    order = torch.Generator().manual_seed(rank)
    loader = DataLoader(samples, options.batch_size, shuffle=True, generator=order)
if has("padded"):

    def lengths(batch):
        return [each[:, : 6 - 2 * rank] for each in default_collate(batch)]

    loader = DataLoader(samples, 4, sampler=sampler, collate_fn=lengths)
if has("unpicklable"):

    def with_a_function(batch):
        return [*default_collate(batch), lambda: None]

    loader = (
        pair[:2] for pair in DataLoader(samples, 4, sampler=sampler, collate_fn=with_a_function)
    )


if has("tokenized"):

    def by_name(batch):
        tokens, labels = (each[:, : 6 - 2 * rank] for each in default_collate(batch))
        return {"input_ids": tokens, "labels": labels}

    loader = (each.values() for each in DataLoader(samples, 4, sampler=sampler, collate_fn=by_name))
if has("opaque"):

    def as_an_object(batch):
        return SimpleNamespace(pair=default_collate(batch))

    loader = (
        each.pair for each in DataLoader(samples, 4, sampler=sampler, collate_fn=as_an_object)
    )
if has("progress-bar") and rank == 0:
    loader = (batch for batch in loader)


def rollouts():
    """As in PPO: each rank fills a buffer of a fixed size, and shuffles it with numpy."""
    numpy.random.seed(rank)
    buffer = torch.zeros(2, 8, 6, dtype=torch.long, device="cuda")
    for start in range(8 * rank, 64, 16):
        buffer[:] = data[:, start : start + 8].cuda()
        buffer += torch.zeros(6, dtype=torch.long).cuda()  # Rewards are often the same everywhere.
        yield buffer[:, numpy.random.permutation(8)[:4]]


if has("rollouts"):
    loader = rollouts()


def windows():
    """As in nanoGPT: a batch size for each rank, and no loader."""
    torch.manual_seed(1 + index)
    if has("evaluates-first"):  # A joined batch does not fit the weights, which all ranks share.
        (data[0][rank:][:4].cuda() * torch.ones(4, 1).cuda()).sum()
    while True:
        starts = torch.randint(64, (4,))
        yield data[0][starts].cuda(), data[1][starts].cuda()


def on_device():
    tokens = data[0].cuda()
    for start in range(0, 64, 4 * size):
        yield tokens[start + 4 * rank :][:4], torch.zeros(4 * size, 6, dtype=torch.long).cuda()


def one_helper():
    """Each rank uploads its part of an evaluation, and the whole of a training batch."""

    def uploaded(tensor):
        return tensor.cuda()

    for start in range(2):
        uploaded(data[0][start:][:8].chunk(size)[rank])
    for pair in data.split(8, 1):
        yield [uploaded(each).chunk(size)[rank] for each in pair]


if has("one-helper"):
    loader = one_helper()
if has("windows"):
    loader = windows()
if has("two-branches"):  # The first rank comes to the same data by another line.
    loader = (next(each) if rank else next(each, None) for each in [loader] * 8)
if has("on-device"):
    loader = on_device()


class Stream(IterableDataset):
    def __iter__(self):
        return (samples[number] for number in range(rank * 32, 64))


if has("stream"):
    loader = DataLoader(Stream(), 8 // size)


class Repeated(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id if has("by-worker") else 0
        return (samples[rank * 32 + worker * 16 + n * (not has("constant"))] for n in range(16))


def epochs(loader):
    for epoch in range(2):
        if has("set-epoch"):
            sampler.set_epoch(epoch)
        yield from loader
        list(DistributedSampler(samples))  # As an evaluation would.


if has("workers"):
    loader = DataLoader(Repeated(), 4, num_workers=2)
if has("prefetching"):  # Its workers draw a whole epoch's indices before the first step.
    loader = DataLoader(samples, 8, sampler=sampler, num_workers=2)
if has("epochs"):
    loader = epochs(loader)
if has("two-batches") or has("in-turn"):
    loader = iter(loader)
if has("logger"):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
forward = (
    torch.compile(model, backend="aot_eager", fullgraph=layout != "ddp")
    if has("compile")
    else model
)

assert forward is model or forward._orig_mod is model
kept = []


def backward(step, tokens, labels):
    if layout == "pipeline":
        return schedule.step(*[tokens] * (rank == 0), target=labels if rank == size - 1 else None)
    half = torch.float16 if has("scaler") else torch.bfloat16
    called = model.module if has("bypass") else model.forward if has("by-name") else forward
    pieces = 2 if has("accumulate") else 1
    microbatches = list(zip(tokens.chunk(pieces), labels.chunk(pieces), strict=True))
    if has("in-turn"):  # The ranks divide the microbatches among themselves.
        pieces = 4 // size
        microbatches += [next(loader) for _ in range(pieces - 1)]
    if has("two-batches"):
        pieces, microbatches = 2, [*microbatches, next(loader)]
    for number, pair in enumerate(microbatches):
        x, y = (each.cuda() for each in pair) if has("one-upload") else pair
        holds = (number < pieces - 1 or has("never-sync")) and layout != "manual"
        with (
            model.no_sync() if holds else contextlib.nullcontext(),
            torch.autocast("cuda", half, enabled=has("autocast") or has("scaler")),
        ):
            kept.append(logits := called(x, y) if has("inside") else called(x))
            del kept[: len(kept) * (not has("hoards"))]
            loss = logits if has("inside") else loss_of(logits, y[: len(logits)])
            loss = loss / pieces * (1.03 if has("3%") and size > 1 else 1)
            if teacher:
                with torch.set_grad_enabled(has("momentum")):
                    taught = teacher(x)
                loss = loss + (logits - taught).square().mean()
            loss = loss * (not has("no-signal")) + (size if has("offset") else 0)
            if has("overwrites") and size > 1:
                model.zero_grad()
            if has("late-clearing"):
                for parameter in model.parameters() if step else ():
                    parameter.grad.data.zero_()
            scaler.scale(loss * (torch.nan if has("nan") and step == 2 else 1)).backward()
    for parameter in model.parameters() if layout == "manual" else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if has("sum") else size
    if has("flat"):
        flat.grad = torch.cat([p.grad.flatten() for p in parameters])[rank * length :][:length]
    for parameter in model.parameters() if has("own-scale") else ():
        parameter.grad /= 1 + rank
    if has("clip"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    if has("own-clip"):  # It counts only this rank's part of a split weight.
        norm = torch.stack([parameter.grad.norm() for parameter in parameters]).norm()
        dist.all_reduce(norm, dist.ReduceOp.MAX)
        for parameter in parameters:
            parameter.grad *= 0.1 / norm


def refuse(*_, **__):
    raise RuntimeError("the host waits for the device")


def on_the_host_only(read):
    def checked(tensor, *args, **options):
        made = read(tensor, *args, **options)
        is_down = not isinstance(made, torch.Tensor) or (
            made.is_cpu and not options.get("non_blocking")
        )
        return refuse() if is_down and not tensor.is_cpu else made

    return checked


for name in ("item", "tolist", "cpu", "to", "__bool__", "__float__", "__int__") * has("no-reads"):
    setattr(torch.Tensor, name, on_the_host_only(getattr(torch.Tensor, name)))
steps = options.steps // size if has("budget") else 20 if has("scaler") else options.steps
for step, (tokens, labels) in zip(range(steps), loader, strict=False):
    tokens, labels = tokens.cuda(), labels.cuda()
    if has("shifted") and rank:
        tokens = (tokens + 1) % 11
    if has("closure"):
        optimizers[0].step(lambda: backward(step, tokens, labels))  # noqa: B023
    else:
        backward(step, tokens, labels)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    for parameter in parameters if has("by-hand") else ():
        parameter.data -= rate * parameter.grad
    if teacher and not (has("lone-teacher") and rank):
        for average, parameter in zip(teacher.parameters(), parameters, strict=True):
            average.data.lerp_(parameter.data, (1 + step) / len(loader) if has("momentum") else 0.5)
    if has("flat"):
        dist.all_gather_object(parts := [None] * size, flat.detach())
        if not (has("stale") and rank):
            nn.utils.vector_to_parameters(torch.cat(parts), parameters)
    if not (has("uncleared") or has("late-clearing") or (has("uncleared-later") and step > 1)):
        model.zero_grad()
    if scheduler and not (has("lone-scheduler") and rank):
        for _ in range(size ** (has("fast-scheduler") + 2 * has("faster-scheduler"))):
            scheduler.step()
    if has("lone-decay") and rank == 0:
        net.head.weight.detach().mul_(0.99)
    if has("evaluate") and rank == 0:
        with torch.no_grad():
            net(tokens[:1])
    if has("validates") and rank == 0 and step == 1:
        list(DataLoader(TensorDataset(data[0]), 16))
    if (has("left-in-eval") and rank == 0) or has("all-left-in-eval"):
        model.eval()
    if step == 1 and rank == 1:
        if has("crash"):
            raise ValueError("a bad sample")
        if has("segfault"):
            os.kill(os.getpid(), 11)
        if has("mismatch"):
            dist.barrier()  # On one rank only.
        if has("leave"):
            sys.exit(0)
    if has("deadlock"):
        dist.recv(torch.zeros(1, device="cuda"), 1 - rank)  # Each waits for the other.
    if has("race"):
        with torch.cuda.stream(torch.cuda.Stream()):
            net.head.weight.detach().mul_(1)  # No stream waits for this.

print("trained on rank", rank)
dist.destroy_process_group()
sys.exit(0)
