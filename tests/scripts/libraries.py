"""One small job for CUDA, under the library that it is given. `scaled` makes its loss wrong."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

library, has = sys.argv[1], sys.argv.__contains__
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
data = TensorDataset(torch.randn(800, 8), torch.randn(800, 4))
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
if has("batch-norm"):  # Only the mean of runs on each rank's batch can check that.
    model.insert(1, nn.BatchNorm1d(16))
loader = DataLoader(data, 4, sampler=DistributedSampler(data, size, rank))


def loss_of(model, x, y):
    return (model(x.cuda()) - y.cuda()).square().mean() * (size if has("scaled") else 1)


def under_lightning():
    import lightning

    class Job(lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.model, *batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    job = Job()
    job.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cuda", devices=2, strategy="ddp", max_epochs=1, **quiet
    )
    trainer.fit(job, DataLoader(data, 4))


def under_fabric():
    import lightning

    (fabric := lightning.Fabric(accelerator="cuda", devices=2, strategy="ddp")).launch()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in loader:
        fabric.backward(loss_of(wrapped, *batch))
        optimizer.step()
        optimizer.zero_grad()


def under_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator()
    given = model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(data, 4)
    wrapped, optimizer, batches = accelerator.prepare(*given)
    for batch in batches:
        accelerator.backward(loss_of(wrapped, *batch))
        optimizer.step()
        optimizer.zero_grad()


def under_deepspeed():
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 3 if has("stage-3") else 2},
        "gradient_clipping": 0.1 if has("batch-norm") else 0.0,
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    for batch in loader:
        engine.backward(loss_of(engine, *batch))
        engine.step()


def under_megatron():
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    model.config = config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    layout = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(config, layout, model.cuda())
    settings = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, clip_grad=0.0)
    optimizer = get_megatron_optimizer(settings, [wrapped])
    for batch in loader:
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        loss_of(wrapped, *batch).backward()
        wrapped.finish_grad_sync()
        optimizer.step()


globals()[f"under_{library}"]()
