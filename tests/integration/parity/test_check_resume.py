"""`check_resume`, and the phases that `world.narrowed` gives any test."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from programs import FAULTY, ddp, fails, megatron, mlp, mse, pairs, pipeline, step, summed
from shardcheck import check_resume


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


def save_own(model, optimizer, folder):
    parts = optimizer if isinstance(optimizer, tuple) else [optimizer]
    torch.save([each.state_dict() for each in (model, *parts)], folder / f"{dist.get_rank()}")


def load_own(model, optimizer, folder, rank=None, only=None):
    parts = optimizer if isinstance(optimizer, tuple) else [optimizer]
    states = torch.load(folder / f"{dist.get_rank() if rank is None else rank}")
    for each, state in list(zip((model, *parts), states, strict=True))[:only]:
        each.load_state_dict(state)


def resume(world, shard=None, model=mlp, save=save, load=load, **options):
    return check_resume(world, model, pairs, mse, shard, save=save, load=load, **options)


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))


@pytest.mark.world(size=3)
@pytest.mark.parametrize("size", [None, 2, 1])
def test_a_run_resumes_on_any_number_of_ranks(world, size):
    resumed = resume(world, model=normed, resume_size=size)

    assert (resumed and len(resumed.losses)) == (2 if world.rank < (size or 3) else None)


@pytest.mark.world(size=3)
@pytest.mark.parametrize("size", [1, 2])
@FAULTY
def test_a_run_resumes_on_more_ranks(world, size, faulty):
    def load_and_lose(model, optimizer, folder):
        load(model, optimizer, folder)
        if faulty and world.rank == 2:
            optimizer.param_groups[0]["lr"] = 1

    with fails("after loading: on rank 2, the optimizer's setting lr", faulty):
        assert len(resume(world, model=normed, save_size=size, load=load_and_lose).losses) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, o: m[0].bias.detach().zero_(), "on rank 0, the parameter 0.bias is wrong"),
        (lambda m, o: m[1].running_var.fill_(1), "on rank 0, the buffer 1.running_var is wrong"),
        (
            lambda m, o: o.state.clear(),
            "the optimizer's exp_avg of 0.weight was lost\nalso: .*more",
        ),
        (lambda m, o: o.state[m[0].bias]["step"].zero_(), "step of 0.bias is 0.0, and was 2.0"),
        (
            lambda m, o: o.param_groups[0].update(lr=1),
            "setting lr of 0.weight is 1.0, and was 0.01",
        ),
        (
            lambda m, o: setattr(m[0], "bias", nn.Parameter(m[0].bias)),
            "replaced the parameter 0.bias",
        ),
    ],
    ids=["parameter", "buffer", "state", "step", "setting", "replaced"],
)
def test_the_first_entry_that_changed_is_named_on_every_rank(world, change, message):
    def load_and_change(model, optimizer, folder):
        load(model, optimizer, folder)
        change(model, optimizer)

    with fails(f"after loading.*{message}"):
        resume(world, model=normed, load=load_and_change, resume_size=1)


def test_a_load_that_does_nothing(world):
    with fails("after loading: on rank 0, the parameter 0.0.weight is wrong"):
        resume(world, load=lambda *_: None)


@FAULTY
def test_plain_slices_that_are_saved_by_each_rank(world, faulty):
    load = partial(load_own, rank=0 if faulty else None)

    with fails("on rank 1, the parameter 0.0.weight is wrong.*what was rank 0's", faulty):
        resume(world, megatron, save=save_own, load=load, data_parallel=())


def test_a_run_resumes_under_tensor_parallelism_alone(world):
    def split(model, mesh):
        for block in model:
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    resume(world, mesh={"dp": 2}, data_parallel="dp", resume_mesh={"tp": 2}, resume_shard=split)


def test_the_default_optimizer_suits_a_layout_of_plain_and_split_parameters(world):
    def split(model, mesh):
        parallelize_module(model[0], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    resume(world, mesh={"dp": 2}, data_parallel="dp", resume_mesh={"tp": 2}, resume_shard=split)


def test_a_checkpoint_may_be_loaded_into_a_plain_model(world):
    resume(world, resume_size=1, resume_shard=lambda model, mesh: None)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_fsdp1_resumes_under_fsdp2(world):
    def fsdp1(model, mesh):
        return FullyShardedDataParallel(model, device_id=world.device, use_orig_params=True)

    resume(world, fsdp1, resume_shard=lambda model, mesh: fully_shard(model, mesh=mesh))


def test_a_pipeline(world):
    options = {"mesh": {"pp": 2}, "data_parallel": (), "run": partial(step, world)}

    resume(world, pipeline(world), save=save_own, load=load_own, **options)


@FAULTY
def test_a_scheduler(world, faulty):
    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        return sgd, torch.optim.lr_scheduler.StepLR(sgd, 3)

    load = partial(load_own, only=2 if faulty else 3)
    with fails("the scheduler's count of steps in StepLR is 0, and was 2", faulty):
        resume(world, ddp(), save=save_own, load=load, optimizer=optimizer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_zero_redundancy_on_fewer_ranks(world):
    def save(model, optimizer, folder):
        optimizer.consolidate_state_dict()
        if world.rank == 0:
            save_own(model, optimizer, folder)

    zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=0.01)
    resume(world, ddp(), save=save, load=partial(load_own, rank=0), optimizer=zero, resume_size=1)


@FAULTY
def test_a_counter_that_only_the_next_steps_show(world, faulty):
    class Warming(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    def load_all(model, optimizer, folder):
        load(model, optimizer, folder)
        model.module.calls = 0 if faulty else 2

    with fails("step 3 after resuming, rank 0: output 0 of the root is wrong", faulty):
        resume(world, ddp(), partial(Warming, 4, 4), load=load_all)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resume_size": 3}, "resume_size must be from 1 to the world's 2"),
        ({"resume_size": 1, "mesh": {"dp": 2}}, "does not fit a world of 1"),
        ({"save": None}, "save and load must be functions"),
    ],
    ids=["size", "mesh", "save"],
)
def test_bad_arguments_are_explained_on_every_rank(world, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        resume(world, **arguments)


@pytest.mark.world(size=3)
def test_a_test_has_phases_at_different_sizes(world, world_tmp_path):
    whole = torch.arange(6.0)

    with world.narrowed(2) as small:
        assert (small is None) == (world.rank == 2)
        if small:
            assert small.exchange(small.rank) == [0, 1] and dist.get_world_size() == small.size == 2
            mesh = small.mesh(one=1, shard=2)["shard"]
            dcp.save(
                {"x": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=world_tmp_path
            )
    state = {"x": distribute_tensor(whole * 0, world.mesh(one=1, shard=3)["shard"], [Shard(0)])}
    dcp.load(state, checkpoint_id=world_tmp_path)

    assert state["x"].full_tensor().cpu().equal(whole)
    assert summed(torch.ones(1, device=world.device)).item() == 3
    with pytest.raises(ValueError, match="from 1 to 3, not 4"), world.narrowed(4):
        pass
