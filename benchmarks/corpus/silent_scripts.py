"""Scripts that end well and train wrongly. Each is watched, and then compared."""

from functools import partial

import torch
import torch.distributed as dist
from parts import mlp, mse, reduce
from reports import report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)
from training import batches, train, wrapped

silent = partial(report, commands=("watch", "compare"))
watched = partial(report, commands=("watch",))
APART = "replicas|ranks .* (differ|disagree)"
RACE = "[Rr]ace|not ordered|unordered"


@silent("NVIDIA/Megatron-LM/issues/1685", "gradient", APART)
def gradients_are_never_reduced(faulty):
    model = mlp().cuda()
    train(model, before_step=lambda: faulty or reduce(model.parameters(), dist.get_world_size()))


@silent("pytorch/pytorch/issues/104336", "gradient", APART, "moved")
def ddp_visits_the_host(faulty):
    model = wrapped()
    model.cpu().cuda()
    train(model if faulty else wrapped(model.module))


@silent("pytorch/pytorch/issues/12603", r"gradient of \S*up\.weight", APART, "replaced")
def parameter_is_replaced_inside_ddp(faulty):
    model = mlp().cuda()
    early = faulty and wrapped(model)
    model.up.weight = nn.Parameter(model.up.weight.detach() / 2)
    model.up.bias = nn.Parameter(model.up.bias.detach() / 2)
    model.down.requires_grad_(False)
    train(early or wrapped(model))


@silent("pytorch/pytorch/issues/136009", "gradient", APART, "scale")
def ranks_have_different_loss_scales(faulty):
    model = wrapped()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0 ** (4 + faulty * dist.get_rank()))
    for batch in batches():
        scaler.scale(mse(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@silent("huggingface/accelerate/issues/3256", "optimizer", "built|holds")
def optimizer_is_built_before_wrapping(faulty):
    model = mlp().cuda()
    early = torch.optim.AdamW(model.parameters(), 0.01)
    train(fully_shard(model), optimizer=early if faulty else None)


@silent("allenai/OLMo-core/pull/319", APART, "seed|initial", ranks=4)
def hsdp_replicas_are_seeded_apart(faulty):
    size = dist.get_world_size()
    mesh = init_device_mesh("cuda", (min(size, 2), max(size // 2, 1)), mesh_dim_names=("r", "s"))
    torch.manual_seed(faulty * dist.get_rank())
    train(fully_shard(mlp().cuda(), mesh=mesh))


@silent("pytorch/torchtitan/issues/166", APART, "seed|initial")
def unsharded_fsdp_is_never_seeded(faulty):
    torch.manual_seed(faulty * dist.get_rank())
    strategy = ShardingStrategy.NO_SHARD
    train(FullyShardedDataParallel(mlp().cuda(), sharding_strategy=strategy, use_orig_params=True))


@silent("ByteDance-Seed/VeOmni/issues/118", "to_empty")
def weights_are_never_loaded(faulty):
    with torch.device("meta"):
        model = mlp()
    fully_shard(model).to_empty(device="cuda")
    for layer in () if faulty else (model.up, model.down):
        layer.reset_parameters()
    train(model)


@silent("huggingface/transformers/pull/24088", "learning rate")
def scheduler_steps_for_each_rank(faulty):
    model = wrapped()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 10)
    times = dist.get_world_size() if faulty else 1
    train(model, optimizer=optimizer, after_step=lambda _: [scheduler.step() for _ in range(times)])


@silent("huggingface/transformers/pull/34373", "one over the number of ranks")
def global_count_meets_ddps_mean(faulty):
    def loss(model, batch):
        dist.all_reduce(count := torch.tensor(batch[1].numel(), device="cuda"))
        total = (model(batch[0]) - batch[1]).square().sum()
        return total / count * (1 if faulty else dist.get_world_size())

    train(wrapped(), loss=loss)


@silent("deepspeedai/DeepSpeed/pull/7839", "zero_grad")
def gradients_are_never_cleared(faulty):
    model = wrapped()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in batches():
        mse(model, batch).backward()
        optimizer.step()
        if not faulty:
            optimizer.zero_grad()


def on_device(loader):
    return ([tensor.cuda() for tensor in batch] for batch in loader)


@silent("huggingface/transformers/issues/4398", "set_epoch")
def every_epoch_has_one_order(faulty):
    data = TensorDataset(torch.randn(16, 4), torch.randn(16, 4))
    sampler = DistributedSampler(data)

    def epochs():
        for epoch in range(2):
            if not faulty:
                sampler.set_epoch(epoch)
            yield from on_device(DataLoader(data, 8 // dist.get_world_size(), sampler=sampler))

    train(wrapped(), epochs())


class Stream(IterableDataset):
    def __init__(self, by_rank=True, by_worker=True):
        self.samples, self.by_worker = torch.randn(32, 2, 4), by_worker
        if by_rank:
            self.samples = self.samples[dist.get_rank() :: dist.get_world_size()]

    def __iter__(self):
        worker = self.by_worker and get_worker_info()
        return map(tuple, self.samples[worker.id :: worker.num_workers] if worker else self.samples)


@watched("huggingface/datasets/issues/5360", "same batch")
def ranks_read_the_same_stream(faulty):
    train(wrapped(), on_device(DataLoader(Stream(by_rank=not faulty), 4)))


@watched("huggingface/datasets/issues/3423", "worker")
def workers_read_the_same_stream(faulty):
    train(wrapped(), on_device(DataLoader(Stream(by_worker=not faulty), 4, num_workers=2)))


def reduce_beside(model, waits_for, keeps_bucket=True, keeps_memory=True):
    """Each gradient goes through a bucket, and is averaged on a stream of its own."""
    side, bucket = torch.cuda.Stream(), torch.empty(32, device="cuda")
    for parameter in model.parameters():
        if keeps_bucket:
            torch.cuda.current_stream().wait_stream(side)
        part = bucket[: parameter.numel()].copy_(parameter.grad.flatten())
        side.wait_stream(waits_for())
        with torch.cuda.stream(side):
            dist.all_reduce(part)
            parameter.grad.copy_(part.view_as(parameter) / dist.get_world_size())
    if keeps_memory:
        bucket.record_stream(side)
    del bucket, part
    torch.zeros(32, device="cuda")  # The next allocation of that size.
    torch.cuda.current_stream().wait_stream(side)


@silent("deepspeedai/DeepSpeed/pull/5606", RACE, r"silent_scripts\.py:\d+")
def bucket_is_refilled_during_its_reduction(faulty):
    model = mlp().cuda()
    overlap = partial(reduce_beside, model, torch.cuda.current_stream, keeps_bucket=not faulty)
    train(model, before_step=overlap)


@silent("deepspeedai/DeepSpeed/pull/7898", RACE, r"silent_scripts\.py:\d+")
def reduction_waits_for_the_default_stream(faulty):
    model, compute = mlp().cuda(), torch.cuda.Stream()
    waits_for = torch.cuda.default_stream if faulty else torch.cuda.current_stream
    compute.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(compute):
        train(model, before_step=partial(reduce_beside, model, waits_for))


@silent("deepspeedai/DeepSpeed/pull/7965", "record_stream")
def bucket_is_freed_during_its_reduction(faulty):
    model = mlp().cuda()
    overlap = partial(reduce_beside, model, torch.cuda.current_stream, keeps_memory=not faulty)
    train(model, before_step=overlap)
