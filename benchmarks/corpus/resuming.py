"""Checkpoints."""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from experts import Experts, place_experts
from parts import mlp, mse, pairs, reduce, split
from reports import report
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import ExponentialLR

from shardcheck import check_resume


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


def scheduled(kind):
    def build(parameters):
        return (optimizer := torch.optim.AdamW(parameters, 0.01)), kind(optimizer)

    return build


def whole_files(name):
    """Saving and loading with `torch.save`, to the file that `name(what)` gives."""

    def save(model, optimizer, folder):
        for what, holder in {"model": model, "optimizer": optimizer}.items():
            torch.save(holder.state_dict(), Path(folder, f"{what}-{torch.distributed.get_rank()}"))

    def load(model, optimizer, folder):
        for what, holder in {"model": model, "optimizer": optimizer}.items():
            holder.load_state_dict(torch.load(Path(folder, name(what))))

    return {"save": save, "load": load}


@report("pytorch/pytorch/issues/140898", "optimizer's (exp_avg|step)", "lost")
def optimizer_with_gradients_loads_nothing(world, faulty):
    def load_after_a_trial(model, optimizer, folder):
        model(torch.ones(4, device=world.device)).sum().backward()
        if not faulty:
            optimizer.zero_grad()
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        optimizer.zero_grad()
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state["m"],
            optim_state_dict=state["o"],
            options=dcp.state_dict.StateDictOptions(strict=False),
        )

    check_resume(world, mlp, pairs, mse, save=save, load=load_after_a_trial)


@report("pytorch/torchtitan/pull/4598", "after loading", r"\blr\b|learning rate")
def cached_state_has_an_old_learning_rate(world, faulty):
    def save_cached(model, both, folder):
        state = dict(zip("mo", get_state_dict(model, both[0]), strict=True))
        if faulty:
            state["o"]["param_groups"][0]["lr"] = 0.01
        dcp.save(state, checkpoint_id=folder)
        torch.save(both[1].state_dict(), Path(folder, f"scheduler-{world.rank}"))

    def load_both(model, both, folder):
        load(model, both[0], folder)
        both[1].load_state_dict(torch.load(Path(folder, f"scheduler-{world.rank}")))

    optimizer = scheduled(lambda optimizer: ExponentialLR(optimizer, 0.5))
    check_resume(world, mlp, pairs, mse, save=save_cached, load=load_both, optimizer=optimizer)


@report("PolymathicAI/the_well/issues/77", "schedul")
def scheduler_is_not_saved(world, faulty):
    def save_both(model, both, folder):
        save(model, both[0], folder)
        torch.save(both[1].state_dict(), Path(folder, f"scheduler-{world.rank}"))

    def load_both(model, both, folder):
        load(model, both[0], folder)
        if not faulty:
            both[1].load_state_dict(torch.load(Path(folder, f"scheduler-{world.rank}")))

    optimizer = scheduled(
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    )
    check_resume(world, mlp, pairs, mse, save=save_both, load=load_both, optimizer=optimizer)


@report("pytorch/torchtitan/pull/1702", "after loading", r"(up|down)\.(weight|bias)", ranks=3)
def cached_state_no_longer_aliases_uneven_shards(world, faulty):
    def load_in_place(model, optimizer, folder):
        state, moments = get_state_dict(model, optimizer)
        if faulty:  # Padding an uneven shard gave it new storage after the state was cached.
            state = {name: x.clone() if len(x) % 3 else x for name, x in state.items()}
        dcp.load(loaded := {"m": state, "o": moments}, checkpoint_id=folder)
        dcp.state_dict.set_optimizer_state_dict(model, optimizer, loaded["o"])

    check_resume(world, mlp, pairs, mse, save=save, load=load_in_place)


@report("KempnerInstitute/KempnerForge/issues/202", "after loading", "experts", r"rank \d's")
def all_ranks_save_experts_under_one_name(world, faulty):
    def run(model, batch):
        mse(model, batch).backward()
        reduce(model.dense.parameters(), 2)
        model.experts.grad /= 2

    files = {"save": save, "load": load}
    if not faulty:
        files = whole_files(lambda what: f"{what}-{world.rank}")
    check_resume(world, Experts, pairs, mse, place_experts, run=run, **files)


@report("huggingface/transformers/pull/48569", "optimizer's exp_avg", r"rank \d's")
def all_ranks_load_the_first_ones_optimizer(world, faulty):
    files = whole_files(
        lambda what: f"{what}-{0 if faulty and what == 'optimizer' else world.rank}"
    )
    check_resume(world, mlp, pairs, mse, lambda m, mesh: split(m), data_parallel=(), **files)
