"""Scripts that go wrong long after their first steps. Each keeps its own intervals."""

import copy
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from parts import mlp, mse
from reports import report
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from training import is_main, wrapped

compared = partial(report, commands=("compare",))
resumed = partial(report, commands=("resume",))
sized = partial(report, commands=("dry-run --device-memory=8GiB",))
STUCK = "finished while|do not match|different collectives|deadlock"
CHECKPOINT, BATCHES = Path("checkpoint.pt"), 60


def samples(count):
    return TensorDataset(*torch.randn(2, count, 4, generator=torch.Generator().manual_seed(count)))


def shared_loader(count=BATCHES * 8):
    data = samples(count)
    return DataLoader(data, 8 // dist.get_world_size(), sampler=DistributedSampler(data))


def strided_loader(count):
    """With no padding, so the first ranks may have a sample more."""
    return DataLoader(
        samples(count), 4, sampler=range(count)[dist.get_rank() :: dist.get_world_size()]
    )


class Job:
    """Trains for some epochs. Each report changes what happens at the end of one."""

    def __init__(self, model=None, loader=None):
        self.model, self.loader = model or wrapped(), loader or shared_loader()
        self.optimizer, self.step = torch.optim.AdamW(self.model.parameters(), 0.01), 0

    def epochs(self, count=4, after_step=lambda: None):
        for epoch in range(count):
            getattr(self.loader.sampler, "set_epoch", int)(epoch)
            self.train(self.loader, after_step)
            yield epoch

    def train(self, batches, after_step=lambda: None):
        self.model.train()
        for batch in batches:
            mse(self.model, [part.cuda() for part in batch]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            after_step()

    @torch.no_grad()
    def losses(self, loader=None):
        model = self.model.eval()
        loader = shared_loader(16) if loader is None else loader
        return torch.stack([mse(model, [part.cuda() for part in batch]) for batch in loader])

    def validate(self, is_reduced=True):
        loss = self.losses().mean()
        if is_reduced:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
        return loss.item()


@compared("microsoft/PyMarlin/issues/80", STUCK, "all_reduce")
def one_rank_has_a_batch_more(faulty):
    list(Job(loader=strided_loader(BATCHES * 8 + faulty)).epochs(2))


@compared("speechbrain/speechbrain/issues/1939", STUCK, "all_reduce")
def only_the_main_rank_stops(faulty):
    for epoch in (job := Job()).epochs():
        job.validate()
        if epoch == 1 and (is_main() or not faulty):
            break


@compared("facebookresearch/pytext/pull/585", STUCK, "all_reduce")
def only_the_main_rank_resets_its_patience(faulty):
    best, waited = float("inf"), 0
    for epoch in (job := Job()).epochs():
        score, waited = job.validate() - epoch, waited + 1
        if score < best and (is_main() or not faulty):
            best, waited = score, 0
        if waited == 2:
            break


@compared("huggingface/transformers/issues/17478", STUCK, "barrier")
def ranks_stop_early_on_their_own_metrics(faulty):
    best = float("inf")
    for _ in (job := Job()).epochs(12):
        if (score := job.validate(is_reduced=not faulty)) > best:
            break
        best = score
    dist.barrier()


@compared("vllm-project/speculators/pull/324", STUCK, "barrier")
def ranks_save_the_best_by_their_own_loss(faulty):
    best = float("inf")
    for _ in (job := Job()).epochs(12):
        if (score := job.validate(is_reduced=not faulty)) < best:
            best = score
            if is_main():
                torch.save(job.model.state_dict(), CHECKPOINT)
            dist.barrier()


@compared("lucidrains/DALLE-pytorch/issues/268", "learning rate", "replicas")
def plateau_is_judged_by_each_ranks_loss(faulty):
    scheduler = ReduceLROnPlateau((job := Job()).optimizer, patience=0)
    for _ in job.epochs(12):
        scheduler.step(job.validate(is_reduced=not faulty))


@compared("huggingface/transformers/pull/10596", STUCK, "all_gather")
def final_state_is_gathered_on_one_rank(faulty):
    list((job := Job(FullyShardedDataParallel(mlp().cuda()))).epochs(2))
    if is_main() or not faulty:
        state = job.model.state_dict()
    if is_main():
        torch.save(state, CHECKPOINT)


@compared("alan-turing-institute/autocast/pull/386", "barrier", f"{STUCK}|order")
def final_save_ends_in_a_barrier(faulty):
    def save():
        if is_main():
            torch.save(job.model.state_dict(), CHECKPOINT)
        dist.barrier()

    list((job := Job()).epochs(2))
    if is_main() or not faulty:
        save()
    dist.barrier()


@compared("PrimeIntellect-ai/prime-rl/issues/2515", STUCK, "all_gather")
def sharded_validation_has_uneven_batches(faulty):
    model = mlp().cuda()
    fully_shard(model.up)
    for _ in (job := Job(fully_shard(model))).epochs(2):
        dist.all_reduce(job.losses(strided_loader(16 + faulty)).sum())


@compared("weecology/DeepForest/issues/1407", STUCK, "all_gather")
def rank_with_no_targets_skips_the_metric(faulty):
    for _ in (job := Job()).epochs(2):
        losses = job.losses()
        has_targets = is_main()  # The held-out samples are sorted, and the last are all empty.
        if has_targets or not faulty:
            dist.all_gather([losses.clone() for _ in range(dist.get_world_size())], losses)


@compared("Chris-hughes10/pytorch-accelerated/pull/53", "all_gather", "do not match")
def last_evaluation_batch_is_gathered_unpadded(faulty):
    for _ in (job := Job()).epochs(2):
        for x, _ in strided_loader(13):
            with torch.no_grad():
                found = job.model.eval()(x.cuda())
            found = found if faulty else nn.functional.pad(found, (0, 0, 0, 4 - len(found)))
            dist.all_gather([found.clone() for _ in range(dist.get_world_size())], found)


@compared("Lightning-AI/pytorch-lightning/issues/20340", r"gradient of \S*up\.", "replicas")
def backbone_is_unfrozen_inside_ddp(faulty):
    model = mlp()
    model.up.requires_grad_(False)
    for epoch in (job := Job(wrapped(model))).epochs():
        if epoch == 2:
            model.up.requires_grad_(True)
            job.model = job.model if faulty else wrapped(model)


@compared("huggingface/diffusers/issues/3954", "learning rate")
def schedule_runs_out_early(faulty):
    """It is flat at first, so the first steps have the right rate."""
    size = dist.get_world_size()
    length = 4 * BATCHES * (1 if faulty else size)
    scheduler = LambdaLR((job := Job()).optimizer, lambda n: min(max(2 - 2 * n / length, 0), 1))
    list(job.epochs(after_step=lambda: [scheduler.step() for _ in range(size)]))


@compared("WalkingMeatAxolotl/AnimaLoraStudio/pull/305", "gradient", "epoch")
def tail_of_an_epoch_leaks_into_the_next(faulty):
    job = Job(loader=shared_loader(8 * 62))
    for epoch in range(3):
        job.loader.sampler.set_epoch(epoch)
        for count, batch in enumerate(job.loader, 1):
            mse(job.model, [part.cuda() for part in batch]).backward()
            if count % 4 == 0 or (count == len(job.loader) and not faulty):
                job.optimizer.step()
                job.optimizer.zero_grad()


def large():
    return nn.Sequential(nn.Linear(4, 2**14), nn.Linear(2**14, 2**14), nn.Linear(2**14, 4)).cuda()


@sized("eole-nlp/eole/issues/327", "out of memory", "late_scripts.py", "after step 120")
def save_gathers_every_shard_on_every_device(faulty):
    list((job := Job(fully_shard(large()))).epochs(2))
    moments = [value for state in job.optimizer.state.values() for value in state.values()]
    tensors = [*job.model.state_dict().values(), *(each for each in moments if each.ndim)] * 3
    wholes = [each.full_tensor() if faulty else each.full_tensor().cpu() for each in tensors]
    if is_main():
        torch.save(wholes, CHECKPOINT)


@sized("huggingface/transformers/issues/7232", "out of memory", "evaluation after step 60")
def evaluation_keeps_every_output_on_the_device(faulty):
    head = nn.Linear(4, 2**22).cuda()
    for _ in (job := Job()).epochs(2):
        with torch.no_grad():
            outputs = (head(job.model.eval()(x.cuda())) for x, _ in shared_loader(1600))
            kept = [each if faulty else each.argmax(1) for each in outputs]
        dist.all_reduce(torch.tensor(len(kept), device="cuda"))


def resumable(order):
    """Saves every 40 steps. `order` has the epoch, the batches of it that are done, and at load."""

    def save():
        if job.step % 40 == 0 and is_main():
            state = job.model.state_dict(), job.optimizer.state_dict(), job.step
            torch.save(state, draft := CHECKPOINT.with_suffix(".draft"))
            draft.replace(CHECKPOINT)

    job = Job()
    if CHECKPOINT.exists():
        model, optimizer, job.step = torch.load(CHECKPOINT)
        job.model.load_state_dict(model), job.optimizer.load_state_dict(optimizer)
    first, done = divmod(job.step, BATCHES)
    for epoch in range(first, 4):
        number, skipped = order(epoch, done * (epoch == first), (first, done))
        (sampler := copy.copy(job.loader.sampler)).set_epoch(number)
        size = job.loader.batch_size
        indices = list(sampler)[size * skipped :]
        job.train(DataLoader(sampler.dataset, size, sampler=indices), save)


@resumed("modelscope/ms-swift/issues/10050", "samples|batch")
def rebuilt_sampler_starts_at_epoch_zero(faulty):
    resumable(lambda epoch, done, _: (0 if faulty and done else epoch, done))


@resumed("NVIDIA-NeMo/Megatron-Bridge/pull/4601", "samples|batch|steps")
def offset_is_applied_to_every_later_epoch(faulty):
    resumable(lambda epoch, done, loaded: (epoch, loaded[1] if faulty else done))


@resumed("huggingface/accelerate/pull/4233", "samples|batch")
def resumed_epochs_order_comes_twice(faulty):
    resumable(lambda epoch, done, at: (epoch - bool(faulty and at[1] and epoch > at[0]), done))
