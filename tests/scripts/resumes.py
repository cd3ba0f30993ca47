"""A script that saves and resumes rightly, but for the words on its command line."""

import copy
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has = sys.argv[1:].__contains__
dist.init_process_group("cpu:gloo,cuda:nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 8), torch.randn(48, 4))
layers = nn.Linear(8, 16), nn.Dropout(0.2 if has("dropout") else 0), nn.Tanh(), nn.Linear(16, 4)
core = nn.Sequential(*layers, *[nn.BatchNorm1d(4)] * has("norm")).cuda()


class Metric(nn.Module):
    """As one of torchmetrics', it makes a module when it is compared."""

    __hash__ = nn.Module.__hash__

    def __eq__(self, other):
        return nn.Sequential(self, other)


metrics = nn.ModuleList([metric := Metric(), metric])
average = copy.deepcopy(core) if has("average") else None
if has("own_average"):
    nn.init.constant_(average[0].bias, rank)
shadow = {name: p.detach().clone() for name, p in core.named_parameters()} if has("shadow") else {}
model = fully_shard(core) if has("sharded") else nn.parallel.DistributedDataParallel(core)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
scaler = torch.amp.GradScaler("cuda", growth_interval=3, enabled=has("scaler"))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8 // size, sampler=sampler, generator=torch.Generator())
torch.manual_seed(1 + rank)
step = seen = 0


class Wrapper(torch.optim.Optimizer):
    """As torchtitan's list of optimizers, it has no state of its own."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.all = [inner]

    def step(self):
        self.all[0].step()


def write(state, path):
    time.sleep(0.5 * has("thread"))
    torch.save(state, path if has("in_place") else f"{path}.tmp")
    has("in_place") or os.replace(f"{path}.tmp", path)


def save():
    Path("out").mkdir(exist_ok=True)
    own = {"step": step, "seen": seen, "scheduler": scheduler.state_dict()}
    own |= {"scaler": scaler.state_dict(), "random": torch.cuda.get_rng_state()}
    if has("sharded"):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.async_save if has("async") else dcp.save)(
            state | {"own": own}, checkpoint_id=f"out/{step}"
        )
        return
    own |= {"optimizer": optimizer.state_dict(), "shadow": shadow}
    own |= {"average": average and average.state_dict()}
    weights = {k: v.bfloat16() if has("rounds") else v for k, v in core.state_dict().items()}
    if has("safetensors") and not rank:
        save_file(weights, "out/model.safetensors")
    state = copy.deepcopy(own | {"model": weights}), f"out/last{rank}.pt"
    threading.Thread(target=write, args=state).start() if has("thread") else write(*state)
    for name in ("best", str(step)) if has("two_folders") else ():
        os.makedirs(f"kept/{name}", exist_ok=True)
        os.replace(state[1], f"kept/{name}/{rank}.pt") if name != "best" else write(
            state[0], f"kept/best/{rank}.pt"
        )


def load():
    if has("sharded"):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        state["own"] = own = {"step": 0, "seen": 0, "scheduler": scheduler.state_dict()}
        dcp.load(state, checkpoint_id=sys.argv[sys.argv.index("--from") + 1])
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        path = f"out/last{0 if size != 2 or has('own_average') else rank}.pt"
        own = torch.load(f"{sys.argv[-1]}/{rank}.pt" if has("two_folders") else path)
        weights = load_file("out/model.safetensors") if has("safetensors") else own["model"]
        core.load_state_dict(
            {f"module.{k}" if has("prefix") else k: v for k, v in weights.items()}, False
        )
        if not (has("no_optimizer") or (has("one_optimizer") and rank)):
            optimizer.load_state_dict(own["optimizer"])
        if not has("no_average"):
            average and average.load_state_dict(own["average"])
            shadow.update(own["shadow"])
        has("no_scaler") or scaler.load_state_dict(own["scaler"])
        has("no_random") or torch.cuda.set_rng_state(own["random"])
    has("no_scheduler") or scheduler.load_state_dict(own["scheduler"])
    return own["step"], 0 if has("no_counter") else own["seen"]


if has("--from") or (Path("out/last0.pt").exists() and not has("never_loads")):
    step, seen = load()
stepped = Wrapper(optimizer) if has("wrapped") else optimizer
place = 0 if has("no_place") else step
while step < (10**9 if has("never_saves") else 10):
    epoch, skipped = divmod(place, len(loader))
    sampler.set_epoch(epoch)
    for x, y in list(loader)[skipped:][: 10 - step if step < 10 else None]:
        loss = (model(x.cuda()) - y.cuda()).square().mean() * (1 + seen / 10)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(stepped)
        scaler.update()
        scheduler.step()
        step, seen, place = step + 1, seen + 1, place + 1
        for name, value in core.named_parameters() if average or shadow else ():
            (shadow[name] if shadow else average.get_parameter(name)).detach().lerp_(
                value.detach(), 0.1
            )
        torch.save(loss.detach().cpu(), f"loss{rank}.pt")
        if step % (10 if has("at_the_end") else 4) == 0 and not has("never_saves"):
            save()
