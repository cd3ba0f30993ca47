"""Scripts that hang on NCCL. Each is watched. To be explained, it must get the call at fault."""

from functools import partial

import torch
import torch.distributed as dist
from parts import Paired, joined, layers, mlp, mse, summed, swapped
from reports import report
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from training import batches, is_main, train, wrapped

HERE = r"(hanging_scripts|parts|training)\.py:\d+"
watched = partial(report, commands=("watch",))


def gather_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@watched("PaddlePaddle/PaddleFormers/pull/3010", "all_to_all|alltoall", HERE)
def idle_expert_cuts_the_graph(faulty):
    def exchange(rows, received, sent):
        output = rows.new_empty(sum(received), 4)
        dist.all_to_all_single(output, rows.contiguous(), received, sent)
        return output

    def travel(rows, *sizes):
        there, back = (partial(exchange, received=a, sent=b) for a, b in (sizes, sizes[::-1]))
        return Paired.apply(rows, there, back)

    def loss(model, batch):
        sent, received = [4, 0], [4, 4] if is_main() else [0, 0]
        rows = travel(model.dense(batch[0]), received, sent)
        if len(rows):
            rows = model.expert(rows)
        elif faulty:
            rows = rows.new_empty(0, 4, requires_grad=True)
        return (travel(rows, sent, received) - batch[1]).square().mean()

    torch.manual_seed(dist.get_rank())
    train(layers(dense=mlp(), expert=mlp()).cuda(), loss=loss)


@watched("deepspeedai/DeepSpeed/issues/6809", "all_to_all|alltoall", "shape|size", HERE)
def ranks_choose_their_own_capacity(faulty):
    capacity = torch.tensor(3 + dist.get_rank(), device="cuda")
    if not faulty:
        dist.all_reduce(capacity, dist.ReduceOp.MAX)
    swapped(mlp().cuda()(torch.randn(2, int(capacity), 4, device="cuda")))


@watched("deepspeedai/DeepSpeed/issues/6634", "all_to_all|alltoall", HERE)
def one_rank_stops_generating_first(faulty):
    expert, x = mlp().cuda(), torch.randn(2, 4, device="cuda")
    for length in range(9):
        goes_on = torch.tensor(length < 2 + dist.get_rank(), device="cuda").float()
        if not (goes_on if faulty else summed(goes_on)):
            break
        x = swapped(expert(swapped(x)))
    dist.barrier()


class Chooser(nn.ModuleList):
    def forward(self, x, uses_all):
        chosen = self if uses_all or is_main() else self[:1]
        return sum(expert(x) * (n == 0 or is_main()) for n, expert in enumerate(chosen))


@watched("deepspeedai/DeepSpeed/issues/5066", "all_gather|allgather", HERE)
def sharded_expert_gets_no_token_on_one_rank(faulty):
    model = layers(experts=Chooser([mlp(), mlp()])).cuda()
    for expert in model.experts:
        fully_shard(expert)
    train(model, loss=lambda m, batch: mse(partial(m.experts, uses_all=not faulty), batch))


@watched("deepspeedai/DeepSpeed/issues/7044", "broadcast", "int32", "int64", HERE)
def choice_is_broadcast_into_another_dtype(faulty):
    if is_main():
        choice = torch.multinomial(torch.ones(3), 1).cuda()
    else:
        choice = torch.zeros(1, dtype=torch.int32 if faulty else torch.int64, device="cuda")
    dist.broadcast(choice, 0)
    train(wrapped())


@watched("huggingface/trl/issues/3933", "all_gather|allgather", "shape|size", HERE)
def ragged_entropies_are_gathered(faulty):
    def loss(model, batch):
        output = model(batch[0])
        entropies = output.detach().flatten()[: 9 + dist.get_rank()]
        joined(entropies if faulty else nn.functional.pad(entropies, (0, 16 - len(entropies))))
        return output.square().mean()

    train(wrapped(), loss=loss)


@watched("Lightning-AI/pytorch-lightning/issues/19106", "all_reduce|allreduce", HERE)
def ranks_log_different_keys(faulty):
    def log(value):
        for _ in ["loss"] if faulty and is_main() else ["loss", "rare"]:
            summed(value)

    train(wrapped(), after_step=log)


@watched("Lightning-AI/pytorch-lightning/issues/8821", "all_reduce|allreduce", HERE)
def one_rank_logs_with_a_reduction(faulty):
    train(wrapped(), after_step=lambda value: is_main() and (summed(value) if faulty else value))


@watched("Lightning-AI/pytorch-lightning/issues/16417", "broadcast", HERE)
def one_rank_evaluates_through_ddp(faulty):
    model = wrapped(layers(body=mlp(), norm=nn.BatchNorm1d(4)))

    def evaluate(_):
        if is_main():
            with torch.no_grad():
                (model if faulty else model.module)(torch.randn(4, 4, device="cuda"))
        dist.barrier()

    train(model, after_step=evaluate)


@watched("pytorch/pytorch/issues/141069", "all_reduce|allreduce", HERE)
def ranks_have_unequal_numbers_of_batches(faulty):
    train(wrapped(), batches(3 + faulty * is_main()))
    dist.barrier()


@watched("huggingface/accelerate/issues/2000", "all_gather|allgather", HERE)
def only_the_main_rank_saves(faulty):
    train(model := fully_shard(mlp().cuda()))
    if is_main() or not faulty:
        gather_state(model)
    dist.barrier()


@watched("pytorch/pytorch/issues/77562", "all_gather|allgather", HERE)
def ranks_disagree_on_the_best_loss(faulty):
    def save_if_best(_):
        score = torch.ones(1, device="cuda")
        dist.reduce(score, 0) if faulty else dist.all_reduce(score)
        if score > 1.5:
            gather_state(model)

    train(model := fully_shard(mlp().cuda()), after_step=save_if_best)
