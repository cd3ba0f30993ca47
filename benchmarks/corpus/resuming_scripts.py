"""Scripts that go on from a checkpoint, but not where they stopped."""

import copy
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from parts import mlp, mse
from reports import report
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from training import batches

resumed = partial(report, commands=("resume",))
CHECKPOINT, EPOCH = Path("checkpoint.pt"), 4


class Job:
    """It restores everything. Each report changes one part."""

    def __init__(self, saves_at=6, microbatches=1, dropout=0.0):
        self.saves_at, self.microbatches, self.step = saves_at, microbatches, 0
        self.core = nn.Sequential(nn.Dropout(dropout), mlp()).cuda()
        self.model = nn.parallel.DistributedDataParallel(self.core)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = self.new_scheduler()
        self.scaler = torch.amp.GradScaler("cuda", init_scale=4.0, growth_interval=2)
        self.average, self.updates = copy.deepcopy(self.core), 0
        self.parts = ["core", "optimizer", "scheduler", "scaler", "average"]
        shapes = (part.shape[1:] for part in next(iter(batches())))
        self.data = TensorDataset(*(torch.randn(24 * microbatches, *shape) for shape in shapes))
        torch.manual_seed(1 + dist.get_rank())

    def new_scheduler(self):
        return LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

    def save(self):
        generators = [torch.cuda.get_rng_state().cuda() for _ in range(dist.get_world_size())]
        dist.all_gather(generators, generators[0].clone())
        state = {name: getattr(self, name).state_dict() for name in self.parts}
        state |= {"step": self.step, "updates": self.updates, "generators": generators}
        if not dist.get_rank():
            torch.save(state, CHECKPOINT)

    def load(self, state):
        for name in self.parts:
            getattr(self, name).load_state_dict(state[name])
        self.step, self.updates = state["step"], state["updates"]
        torch.cuda.set_rng_state(state["generators"][dist.get_rank()])

    def place(self):
        """The epoch, and the microbatches of it that are done."""
        return self.step // EPOCH, self.step % EPOCH * self.microbatches

    def epoch(self, number, skipped):
        sampler = DistributedSampler(self.data)
        sampler.set_epoch(number)
        indices = list(sampler)[3 * skipped :]
        return DataLoader(self.data, 3, sampler=indices, generator=torch.Generator())

    def run(self):
        if CHECKPOINT.exists():
            self.load(torch.load(CHECKPOINT, "cpu"))
        first, skipped = self.place()
        for number in range(first, 3):
            for count, batch in enumerate(self.epoch(number, skipped), 1):
                self.scaler.scale(mse(self.model, [part.cuda() for part in batch])).backward()
                if count % self.microbatches == 0:
                    self.update()
            skipped = 0

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.step, self.updates = self.step + 1, self.updates + 1
        for mean, value in zip(self.average.parameters(), self.core.parameters(), strict=True):
            mean.detach().lerp_(value.detach(), 1 / self.updates)
        if self.step == self.saves_at:
            self.save()


def after_loading(job, change):
    load = job.load
    job.load = lambda state: (load(state), change(state))


def without(part, faulty):
    job = Job()
    job.parts = [name for name in job.parts if name != part or not faulty]
    job.run()


@resumed("huggingface/accelerate/issues/2016", "reads the batch of step 3", "epoch")
def skipping_starts_in_the_first_epoch(faulty):
    job = Job()
    epoch = job.epoch
    job.epoch = lambda number, skipped: epoch(0 if faulty and skipped else number, skipped)
    job.run()


@resumed("EleutherAI/gpt-neox/pull/308", "step 7 reads", "too early|twice")
def skipping_forgets_the_microbatches(faulty):
    job = Job(microbatches=2)
    if faulty:
        job.place = lambda: divmod(job.step, EPOCH)
    job.run()


@resumed("verl-project/verl/issues/7401", "step 5 reads|ends after", "skip|epoch")
def an_epoch_is_skipped_at_its_boundary(faulty):
    job = Job(saves_at=EPOCH)
    if faulty:
        job.place = lambda: (job.step // EPOCH, EPOCH if job.step else 0)
    job.run()


@resumed("hiyouga/EasyR1/issues/57", "reads the batch of step 1", "starts again")
def the_place_in_the_data_is_not_saved(faulty):
    job = Job()
    if faulty:
        job.place = lambda: (0, 0)
    job.run()


@resumed("lightly-ai/lightly-train/pull/301", "learning rate", "schedule")
def the_scheduler_is_not_saved(faulty):
    without("scheduler", faulty)


@resumed("torch-points3d/torch-points3d/pull/630", "learning rate", "step 7", "schedule")
def a_new_scheduler_resets_the_rate(faulty):
    def renew(state):
        job.scheduler = job.new_scheduler()
        job.scheduler.load_state_dict(state["scheduler"])
        faulty or job.optimizer.load_state_dict(state["optimizer"])

    after_loading(job := Job(), renew)
    job.run()


@resumed("EvolvingLMMs-Lab/OneVision-Encoder/pull/65", "exp_avg is zero", "not saved")
def the_optimizer_is_not_saved(faulty):
    without("optimizer", faulty)


@resumed("allenai/tango/issues/154", "loss scale", "scaler's state_dict")
def the_scaler_is_not_saved(faulty):
    without("scaler", faulty)


@resumed("BangLiu/QANet-PyTorch/issues/4", "in the module Sequential", "saved and loaded")
def the_average_is_made_before_the_load(faulty):
    without("average", faulty)


@resumed("ultralytics/yolov5/issues/310", "the parameter", "average|module Sequential")
def the_average_is_loaded_as_the_model(faulty):
    job = Job()
    after_loading(job, lambda state: faulty and job.core.load_state_dict(state["average"]))
    job.run()


@resumed("lightly-ai/lightly-train/pull/892", "module Sequential", "counter")
def the_average_counts_from_zero(faulty):
    job = Job()
    after_loading(job, lambda state: faulty and vars(job).update(updates=0))
    job.run()


@report("radixark/miles/pull/3187", "random state", "on rank 1", commands=("resume --exact",))
def every_rank_gets_the_first_ones_generator(faulty):
    job = Job(dropout=0.2)
    after_loading(job, lambda state: faulty and torch.cuda.set_rng_state(state["generators"][0]))
    job.run()
