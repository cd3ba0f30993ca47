"""Data parallelism: reduction, accumulation, clipping, and losses over the whole batch."""

import torch
import torch.distributed as dist
from parts import (
    CLIPPING,
    INVERSE,
    UNREDUCED,
    Paired,
    check,
    clip,
    gradients,
    joined,
    layers,
    mlp,
    mse,
    reduce,
    shared,
    squares,
    summed,
)
from pipelines import tied, tokens
from reports import report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel


def ddp(model, mesh):
    return DistributedDataParallel(model)


def halves(batch):
    return list(zip(*(tensor.chunk(2) for tensor in batch), strict=True))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter = mlp().requires_grad_(False), mlp()

    def forward(self, x):
        return self.base(x) + self.adapter(x)


@report("kohya-ss/sd-scripts/pull/989", r"adapter\.", UNREDUCED)
def adapter_runs_outside_its_wrapper(world, faulty):
    def shard(model, mesh):
        return model, DistributedDataParallel(model.adapter)

    def run(parallel, batch):
        mse(parallel[0], batch).backward()
        reduce([] if faulty else parallel[0].adapter.parameters(), 2)

    check(world, shard, Adapted, run=run)


@report("pytorch/pytorch/issues/69031", r"gradient of first\.", UNREDUCED)
def only_the_last_microbatchs_layers_are_reduced(world, faulty):
    def loss(model, batch):
        return sum(map(mse, model, halves(batch)))

    def run(model, batch):
        for layer, part in zip(model, halves(batch), strict=True):
            mse(layer, part).backward()
        reduce((layer if faulty else model).parameters(), 2)

    check(world, lambda m, mesh: None, lambda: layers(first=mlp(), last=mlp()), loss=loss, run=run)


@report("huggingface/accelerate/pull/3154", r"(embed|head)\.weight", "tied")
def to_empty_unties_the_weights(world, faulty):
    def shard(model, mesh):
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for module in model.to("meta"):
            module.to_empty(device=world.device, recurse=False)
        if not faulty:
            model.head.weight = model.embed.weight
        model.load_state_dict(state)
        fully_shard(model, mesh=mesh)

    check(world, shard, tied, tokens)


@report("huggingface/transformers/pull/35438", "microbatches")
def accumulated_loss_is_not_divided(world, faulty):
    def run(model, batch):
        for part in halves(batch):
            (mse(model, part) / (1 if faulty else 2)).backward()

    check(world, run=run)


@report("huggingface/trl/issues/2175", "mean of (their )?means")
def microbatches_have_unequal_tokens(world, faulty):
    def loss(model, batch, reduction="mean"):
        return F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)

    def run(model, batch):
        for part in halves(batch):
            (loss(model, part) / 2 if faulty else loss(model, part, "sum") / 5).backward()

    def batch(index):
        return torch.randn(8, 4), torch.tensor([0, 1, 2, 3, 1, -100, -100, -100])

    check(world, batch=batch, loss=loss, run=run)


@report("allenai/open-instruct/pull/1498", "earlier (microbatch|backward)|last microbatch")
def each_backward_resets_the_accumulator(world, faulty):
    def run(model, batch):
        for part in halves(batch):
            if faulty:
                model.zero_grad()
            (mse(model, part) / 2).backward()

    check(world, run=run)


@report("deepspeedai/DeepSpeed/pull/3790", "before_step", "clip")
def sharded_optimizer_does_not_clip(world, faulty):
    def before_step(model):
        if not (faulty and isinstance(model.up.weight, DTensor)):
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)

    check(world, before_step=before_step)


@report("sgl-project/SpecForge/pull/663", *CLIPPING)
def each_shard_is_clipped_by_its_own_norm(world, faulty):
    def before_step(model):
        total = squares(gradients(model))
        return clip(gradients(model), total if faulty else summed(total))

    check(world, before_step=before_step)


@report("modelscope/twinkle/pull/290", *CLIPPING)
def whole_gradients_norms_are_summed_again(world, faulty):
    def before_step(model):
        total = squares(gradients(model))
        return clip(gradients(model), summed(total) if faulty else total)

    check(world, ddp, before_step=before_step)


@report("pytorch/torchtitan/pull/1258", "before_step", "clip")
def clipping_uses_up_its_generator(world, faulty):
    def before_step(model):
        parameters = model.parameters() if faulty else list(model.parameters())
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        nn.utils.clip_grads_with_norm_(parameters, 0.05, norm)

    check(world, before_step=before_step)


def contrastive(gather):
    def loss(model, batch):
        images, texts = model(torch.cat(batch)).chunk(2)
        texts = gather(texts)
        labels = torch.arange(len(images), device=images.device)
        offset = dist.get_rank() * len(images) if len(texts) > len(images) else 0
        return F.cross_entropy(images @ texts.T, labels + offset)

    return loss


@report("mlfoundations/open_clip/issues/1047", "all_gather passes no gradient")
def features_are_gathered_with_no_gradient(world, faulty):
    def run(model, batch):
        (value := contrastive(joined if faulty else shared)(model, batch)).backward()
        return value

    check(world, ddp, loss=contrastive(torch.clone), run=run, global_batch=True)


@report("galilai-group/stable-pretraining/pull/409", "gather them from all ranks")
def gathered_features_are_dropped(world, faulty):
    def gather(texts):
        every = shared(texts)
        return texts if faulty else every

    def run(model, batch):
        (value := contrastive(gather)(model, batch)).backward()
        return value

    check(world, ddp, loss=contrastive(torch.clone), run=run, global_batch=True)


@report("lightly-ai/lightly/issues/1977", f"{INVERSE}|one over the number of ranks")
def correlations_are_reduced_outside_autograd(world, faulty):
    def loss(model, batch):
        first, second = model(torch.cat(batch)).chunk(2)
        correlation = first.T @ second / len(first) / dist.get_world_size()
        total = Paired.apply(correlation, summed, torch.clone if faulty else summed)
        return (total - torch.eye(4, device=total.device)).square().sum()

    check(world, ddp, loss=loss, global_batch=True)
