"""Faults that people have reported, each rebuilt small beside its correct twin."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from programs import (
    FAULTY,
    Columns,
    Rows,
    check,
    check_split,
    ddp,
    fails,
    mlp,
    mse,
    pairs,
    pipeline,
    step,
    summed,
)
from shardcheck import check_resume


@FAULTY
def test_an_optimizer_that_is_built_after_a_trial_forward(world, faulty):
    """pytorch/pytorch#149205"""

    def shard(model, mesh):
        fully_shard(model, mesh=mesh)(torch.ones(4, device=world.device))
        if not faulty:
            model.reshard()

    with fails(r"left the root gathered.*optimizer.*0.0.weight.*call reshard\(\)", faulty):
        check(world, shard)


class Rotated(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("frequencies", torch.arange(1.0, 5), persistent=False)

    def forward(self, x):
        return (super().forward(x) * self.frequencies).sin()


@FAULTY
def test_a_buffer_that_no_state_dict_holds(world, faulty):
    """hiyouga/LlamaFactory#10820"""

    def on_meta():
        with torch.device("meta"):
            return Rotated()

    def shard(model, mesh):
        fully_shard(model, mesh=mesh).to_empty(device=world.device)
        trained = fully_shard(Rotated().to(world.device), mesh=mesh)
        model.load_state_dict(trained.state_dict())
        if not faulty:
            model.frequencies = trained.frequencies

    with fails("frequencies came from the meta device and was never given a value", faulty):
        check(world, shard, on_meta)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 12), nn.RMSNorm(3), nn.Linear(12, 4)

    def forward(self, x):
        return self.down(self.norm(self.up(x).unflatten(1, (-1, 3))).flatten(1))


@FAULTY
def test_a_norm_of_each_head_whose_gradient_is_not_summed(world, faulty):
    """NVIDIA-NeMo/RL#3716"""

    def shard(model, mesh):
        model.up, model.down = Columns(model.up, mesh), Rows(model.down, mesh)

    def before_step(model):
        if not faulty:
            dist.all_reduce(model.norm.weight.grad)

    with fails(
        "the gradient of norm.weight.*replicas disagree along the mesh dimension 'tp'.*their sum is right",
        faulty,
    ):
        check_split(world, shard, model=Heads, before_step=before_step)


@FAULTY
def test_dropout_on_a_replicated_activation(world, faulty):
    """NVIDIA/Megatron-LM#206"""

    def run(model, batch):
        torch.manual_seed(7 + world.rank * faulty)
        mse(model, batch).backward()

    with fails("replicated along the mesh dimension 'tp'.*would draw different masks", faulty):
        check_split(world, model=partial(mlp, 0.5), run=run)


@FAULTY
def test_two_pipeline_steps_that_scale_the_gradients(world, faulty):
    """pytorch/torchtitan#1733"""

    def run(schedule, batches):
        for batch in batches:
            step(world, schedule, batch)

    with fails("the schedule ran 2 times.*scale_grads=False.*the gradient of", faulty):
        check(
            world,
            pipeline(world, scale_grads=faulty),
            batch=lambda index: [pairs(index), pairs(index)],
            loss=lambda model, batches: sum(mse(model, b) for b in batches) * (1 if faulty else 2),
            mesh={"pp": 2},
            data_parallel=(),
            run=run,
        )


@FAULTY
def test_a_loss_that_calls_the_module_inside_ddp(world, faulty):
    """huggingface/trl#7245"""
    with fails(
        "the DDP wrapper's forward never ran.*replicas disagree.*their mean is right", faulty
    ):
        check(world, ddp(), loss=lambda model, batch: mse(model.module if faulty else model, batch))


@FAULTY
@pytest.mark.parametrize("place", ["loss", "run"])
def test_a_rank_with_no_label_that_returns_a_new_zero(world, faulty, place):
    """Lightning-AI/pytorch-lightning#12190"""

    def loss(model, batch):
        output, labels = model(batch[0]), batch[1]
        if (labels >= 0).any():
            return F.cross_entropy(output, labels)
        return output.new_zeros((), requires_grad=True) if faulty else output.sum() * 0

    def batch(index):
        return torch.randn(4, 4), torch.randint(4, (4,)) if index == 0 else torch.full((4,), -100)

    run = (lambda model, batch: loss(model, batch).backward()) if place == "run" else None
    with fails("rank 1.*DDP starts no reduction there.*output times zero", faulty):
        check(world, ddp(), batch=batch, loss=loss, run=run)


@FAULTY
def test_a_mean_of_means_over_unequal_numbers_of_tokens(world, faulty):
    """pytorch/torchtitan#1842"""

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def run(model, batch):
        own = (batch[1] >= 0).sum()
        (value := loss(model, batch) * (1 if faulty else own * 2 / summed(own))).backward()
        return value

    def batch(index):
        return torch.randn(4, 4), torch.tensor([[0, 1, 2, 3], [1, -100, -100, -100]][index])

    with fails("the ranks' mean loss is .* the reference gets .* a mean of their means", faulty):
        check(world, batch=batch, loss=loss, run=run, global_batch=True)


@FAULTY
@pytest.mark.world(size=4)
def test_a_clipping_norm_that_counts_replicas(world, faulty):
    """ByteDance-Seed/VeOmni#184"""

    def clip(model):
        gradients = [parameter.grad for parameter in model.parameters()]
        if is_sharded := isinstance(gradients[0], DTensor):
            group = None if faulty else gradients[0].device_mesh.get_group("shard")
            gradients = [gradient.to_local() for gradient in gradients]
        squares = sum(gradient.square().sum() for gradient in gradients)
        norm = (summed(squares, group) if is_sharded else squares).sqrt()
        for gradient in gradients:
            gradient.mul_((0.01 / norm).clamp(max=1))
        return norm

    with fails(
        "before_step returned.*1.4142 is the root of the size of the mesh dimension 'replicate'"
        ".*every gradient is 0.7071.*not again for each replica",
        faulty,
    ):
        check(world, mesh={"replicate": 2, "shard": 2}, before_step=clip)


@FAULTY
def test_the_optimizer_state_of_a_layer_that_is_frozen_at_the_save(world, faulty):
    """pytorch/pytorch#192202"""

    def save(model, optimizer, folder):
        model[0].requires_grad_(False)
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )

    def load(model, optimizer, folder):
        model[0].requires_grad_(not faulty)
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        model[0].requires_grad_(True)

    with fails("after loading: the optimizer's exp_avg of 0.0.weight was lost", faulty):
        check_resume(world, mlp, pairs, mse, save=save, load=load)
