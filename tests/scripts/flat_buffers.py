"""Trains with an optimizer that steps flat copies: LIBRARY STAGE DTYPE [FAULT]."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

library, stage, dtype, *fault = sys.argv[1:]
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 3)).to(
    "cuda", getattr(torch, dtype)
)
torch.manual_seed(1 + rank)


def loss_of(model):
    loss = model(torch.randn(4, 8).to("cuda", getattr(torch, dtype))).float().square().mean()
    return loss * size if fault == ["scaled"] else loss * torch.nan if fault else loss


def with_deepspeed():
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 1000},
        "bf16": {"enabled": dtype == "bfloat16"},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    for _ in range(8):
        engine.backward(loss_of(engine))
        engine.step()


def with_megatron():
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    model.config = config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    shared = {"use_distributed_optimizer": True}
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(**shared), model)
    precision = {"bf16": dtype == "bfloat16", "params_dtype": getattr(torch, dtype)}
    settings = OptimizerConfig(lr=0.01, clip_grad=0.0, **precision, **shared)
    optimizer = get_megatron_optimizer(settings, [wrapped])
    for _ in range(4):
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        loss_of(wrapped).backward()
        wrapped.finish_grad_sync()
        optimizer.step()


globals()[f"with_{library}"]()
