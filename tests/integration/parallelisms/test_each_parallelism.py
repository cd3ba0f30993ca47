"""`check_parity` passes each parallelism when it is right, and says why when it is not."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn import functional as differentiable
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from programs import (
    FAULTY,
    Collective,
    Columns,
    Rows,
    check,
    check_split,
    ddp,
    fails,
    megatron,
    mlp,
    mse,
    pipeline,
    step,
    summed,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def hooked(hook):
    def shard(model, mesh):
        (wrapper := ddp()(model, mesh)).register_comm_hook(None, hook)
        return wrapper

    return shard


@pytest.mark.parametrize("hook", ["allreduce_hook", "fp16_compress_hook"])
def test_ddp_with_a_built_in_hook(world, hook):
    check(world, hooked(getattr(default_hooks, hook)))


def test_a_ddp_hook_that_does_not_divide(world):
    def hook(state, bucket):
        return (
            dist.all_reduce(bucket.buffer(), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    with fails(
        "2 is the size of the mesh dimension 'shard'.*same factor.*hook, which must itself divide"
    ):
        check(world, hooked(hook))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, ""),
        ("never_syncs", r"last forward ran under no_sync\(\).*replicas disagree"),
        ("sums", "2 is the size of .*, and the number of microbatches"),
    ],
)
def test_ddp_with_accumulation(world, fault, message):
    def run(wrapper, batch):
        for is_last, part in enumerate(zip(*(tensor.chunk(2) for tensor in batch), strict=True)):
            with torch.enable_grad() if is_last and fault != "never_syncs" else wrapper.no_sync():
                (mse(wrapper, part) / (1 if fault == "sums" else 2)).backward()

    with fails(message, fault):
        check(world, ddp(), partial(mlp, 0.3), run=run)


@FAULTY
def test_ddp_with_a_branch_that_one_rank_uses(world, faulty):
    class Branching(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x)) if dist.get_rank() else self[0](x)

    with fails("1.0.weight is unused on rank 0.*find_unused_parameters=True", faulty):
        check(world, ddp(find_unused_parameters=not faulty), lambda: Branching(mlp()))


def test_ddp_with_a_sparse_gradient(world):
    model, sgd = partial(nn.Embedding, 9, 4, sparse=True), partial(torch.optim.SGD, lr=0.1)

    check(
        world, ddp(), model, lambda index: (torch.randint(9, (3,)), torch.ones(3, 4)), optimizer=sgd
    )


def test_ddp_broadcasts_its_first_ranks_values_and_buffers(world):
    def model():
        torch.manual_seed(world.rank)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    check(world, ddp(), model)


@FAULTY
def test_zero_redundancy(world, faulty):
    class Zero(ZeroRedundancyOptimizer):
        def _sync_params(self):
            return None if faulty else super()._sync_params()

    with fails("the updated .* replicas disagree.*its gradient was right", faulty):
        check(world, ddp(), optimizer=partial(Zero, optimizer_class=torch.optim.Adam, lr=0.01))


@pytest.mark.parametrize("kind", ["fsdp2", "ddp", "zero"])
def test_a_learning_rate_may_grow_with_the_world(world, kind):
    def optimizer(parameters):
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
        return (zero if kind == "zero" else torch.optim.SGD)(parameters, lr=0.1 * world.size)

    check(world, None if kind == "fsdp2" else ddp(), optimizer=optimizer, steps=2)


def test_a_fault_in_before_step_is_not_shared_by_the_reference(world):
    with fails("after before_step is wrong.*2 times the reference's"):
        check(world, before_step=lambda m: [p.grad.mul_(world.size) for p in m.parameters()])


@FAULTY
def test_under_fsdp2_alone_a_norm_may_be_summed_by_hand(world, faulty):
    def normalise(model):
        parts = [getattr(p.grad, "to_local", p.grad.detach)() for p in model.parameters()]
        total = sum(part.square().sum() for part in parts)
        norm = (summed(total) if not faulty else total + 0 * summed(total)).sqrt()
        for part in parts:
            part.div_(norm)

    with fails("count each element once", faulty):
        check(world, before_step=normalise)


def fsdp1(world, **options):
    policy = ModuleWrapPolicy({nn.Sequential})
    options = {"auto_wrap_policy": policy, "use_orig_params": True, **options}
    return lambda model, mesh: FullyShardedDataParallel(model, device_id=world.device, **options)


@pytest.mark.world(size=3)
@pytest.mark.parametrize(
    "options",
    [{}, {"use_orig_params": False}, {"mixed_precision": MixedPrecision(torch.bfloat16)}],
    ids=["original", "flat", "bfloat16"],
)
def test_fsdp1(world, options):
    check(
        world, fsdp1(world, **options), loss=lambda m, b: F.mse_loss(m(b[0]).to(b[1].dtype), b[1])
    )


@FAULTY
def test_clipping_under_fsdp1(world, faulty):
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01) if faulty else model.clip_grad_norm_(
            0.01
        )

    with fails("after before_step.*call the wrapper's clip_grad_norm_", faulty):
        check(world, fsdp1(world), before_step=clip)


@FAULTY
@pytest.mark.parametrize("place", ["run", "before_step"])
def test_gradients_reduced_by_hand(world, place, faulty):
    def reduce(model):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if faulty else 2

    def run(model, batch):
        mse(model, batch).backward()
        reduce(model)

    with fails("2 is the size of the mesh dimension", faulty):
        check(world, lambda model, mesh: None, **{place: run if place == "run" else reduce})


def test_clipping_hides_no_wrong_scale(world):
    clip = lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # noqa: E731

    with fails("the gradient of 0.0.weight is wrong.*2 is the size"):
        check(world, ddp(), run=lambda m, batch: (mse(m, batch) * 2).backward(), before_step=clip)


@FAULTY
def test_a_reduction_and_clipping_in_one_function(world, faulty):
    def reduce_and_clip(model):
        for parameter in model.parameters():
            parameter.grad = summed(parameter.grad) / (1 if faulty else world.size)
        return nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    with fails(
        "norm that before_step returned is wrong.*2 times.*clipping hides a wrong scale", faulty
    ):
        check(world, lambda model, mesh: None, before_step=reduce_and_clip)


def test_ranks_that_share_a_batch_and_split_nothing_prove_nothing(world):
    with fails("nothing was sharded"):
        check_split(world, lambda model, mesh: None)


def test_tensor_parallelism_on_different_batches(world):
    def shard(model, mesh):
        for block in model:
            parallelize_module(block, mesh, PLAN)

    check_split(world, shard, model=partial(mlp, 0.3))
    with fails(r"whose ranks get different batches.*data_parallel=\(\)"):
        check(world, shard)


@pytest.mark.world(size=[2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_slices_are_followed_through_a_cast(world, dtype):
    def shard(model, mesh):
        megatron(model.to(dtype), mesh)

    def loss(model, batch):
        return mse(model, [tensor.to(model[0][2].bias.dtype) for tensor in batch])

    check_split(world, shard, model=partial(mlp, depth=5), loss=loss)


def test_dropout_on_a_dtensor_that_is_split_along_the_sequence(world):
    def shard(model, mesh):
        for number, block in enumerate(model):
            up = ColwiseParallel(input_layouts=Shard(0) if number else Replicate())
            down = RowwiseParallel(output_layouts=Shard(0), use_local_output=False)
            parallelize_module(block, mesh, {"0": up, "2": down})
        model.register_forward_hook(lambda module, args, output: output.full_tensor())

    check_split(world, shard, model=partial(mlp, 0.5))


def test_a_missing_sum_in_forward_is_named_where_it_happens(world):
    def shard(model, mesh):
        megatron(model, mesh)
        model[1][2].sums = False

    with fails("rank 0: output 0 of 1.2 is wrong.*and so, on rank 0, the gradient of"):
        check_split(world, shard)


def test_a_partial_sum_is_no_fault_until_it_is_used(world):
    def model():
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4, False), nn.Tanh())

    def shard(model, mesh, sums):
        model[0], model[1] = Columns(model[0], mesh), Rows(model[1], mesh)
        model[1].forward = lambda x: F.linear(x, model[1].weight)
        model[2].register_forward_pre_hook(
            lambda _, args: Collective.apply(*args, None, True) if sums else None
        )

    parity = check_split(world, partial(shard, sums=True), model=model)
    assert "such as partial sums" in parity.not_compared[0]
    with fails(
        "output 0 of 2 is wrong.*input 0 of 2 is only this rank's term of a sum along .*'tp'"
    ):
        check_split(world, partial(shard, sums=False), model=model)


def test_a_missing_sum_in_backward_is_named_at_the_first_gradient_after_it(world):
    def shard(model, mesh):
        megatron(model, mesh)
        model[2][0].sums_gradient = False

    with fails("rank 0: the gradient of 1.2.weight is wrong.*also wrong: 0.0.weight"):
        check_split(world, shard, model=partial(mlp, depth=3))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.drop, self.down = nn.Linear(4, 12), nn.Dropout(0.3), nn.Linear(6, 4)

    def forward(self, x):
        gate, value = self.drop(self.both(x)).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


@FAULTY
def test_a_fused_projection(world, faulty):
    def shard(model, mesh):
        model.both = Columns(model.both, mesh, fused=1 if faulty else 2)
        model.down = Rows(model.down, mesh)

    with fails("input 0 of down is wrong", faulty):
        check_split(world, shard, model=Gated)


class Fused(Gated):
    def forward(self, x):
        gate, value = self.both(x).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


def test_a_fused_projection_that_is_split_plainly_is_named(world):
    plan = {"both": ColwiseParallel(), "down": RowwiseParallel()}
    with fails("output 0 of both is right, is split by columns, and is 2 times as wide"):
        check_split(world, lambda model, mesh: parallelize_module(model, mesh, plan), model=Fused)


def test_shares_that_are_joined_in_the_wrong_order(world):
    def shard(model, mesh):
        model.both = Columns(model.both, mesh, fused=2)
        model.both.register_forward_hook(
            lambda *args: torch.cat(differentiable.all_gather(args[2]), 1)
        )

    with fails("output 0 of both is wrong.*the right values in another order"):
        check_split(world, shard, model=Fused)


def test_a_layer_that_gets_anothers_values(world):
    def shard(model, mesh):
        model[1].load_state_dict(model[0].state_dict())
        fully_shard(model, mesh=mesh)

    with fails("freshly sharded 1.0.weight.*the values of 0.0.weight instead"):
        check(world, shard)


def test_another_kind_of_optimizer(world):
    def optimizer(parameters):
        is_sharded = hasattr(parameters[0], "placements")
        return (torch.optim.SGD if is_sharded else torch.optim.AdamW)(parameters, lr=0.01)

    with fails("its optimizer is SGD, and the reference's is AdamW"):
        check(world, optimizer=optimizer)


ACCUMULATIONS = {
    "means": "follows the mean of the microbatches' own losses",
    "last": "follows the last microbatch alone",
    "first": "follows the first microbatch alone",
    "labels": "wrong from its start.*its labels",
}


@pytest.mark.parametrize("mistake", [None, *ACCUMULATIONS])
def test_a_mistake_of_accumulation_is_told_from_the_others(world, mistake):
    def run(model, batch):
        labels = batch[1].flip(0) if mistake == "labels" else batch[1]
        for number, (x, y) in enumerate(zip(batch[0].chunk(2), labels.chunk(2), strict=True)):
            count = 2 * (y >= 0).sum() if mistake == "means" else 3
            is_lost = mistake == ("last", "first")[number]
            (F.cross_entropy(model(x), y, reduction="sum") / count * (not is_lost)).backward()

    with fails(ACCUMULATIONS.get(mistake), bool(mistake)):
        check(
            world,
            batch=lambda index: (torch.randn(4, 4), torch.tensor([0, 1, 2, -100])),
            loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
            run=run,
        )


def test_a_gather_that_cuts_the_graph_is_pointed_at(world):
    def run(model, batch):
        hidden = model[0](batch[0])
        dist.all_gather(parts := [torch.empty_like(hidden) for _ in range(2)], hidden.detach())
        (mse(model[1], (parts[world.rank], batch[1])) + hidden.sin().mean()).backward()

    def loss(model, batch):
        hidden = model[0](batch[0])
        return mse(model[1], (hidden, batch[1])) + hidden.sin().mean()

    with fails(r"all_gather at \S*test_each_parallelism.py:\d+.*passes no gradient"):
        check(world, loss=loss, run=run)


def test_parameters_that_sharding_fuses(world):
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.value, self.down = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)

        def forward(self, x):
            gate, value = (
                self.both(x).chunk(2, -1) if self.gate is None else (self.gate(x), self.value(x))
            )
            return self.down(gate.sigmoid() * value)

    def shard(model, mesh):
        both = nn.Linear(4, 12)
        for name in ("weight", "bias"):
            setattr(
                both,
                name,
                nn.Parameter(torch.cat([getattr(m, name) for m in (model.gate, model.value)])),
            )
        model.gate = model.value = None
        model.both, model.down = Columns(both, mesh, fused=2), Rows(model.down, mesh)

    check_split(world, shard, model=Apart)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda weight: weight[:2],
            r"no rank holds 8 of the 24 elements of 0.0.weight, the first at \[2, 0\]",
        ),
        (lambda weight: weight / 3, r"shard\(\) added or changed 0.0.weight"),
    ],
    ids=["remainder", "scaled"],
)
def test_every_element_must_be_held(world, change, message):
    def shard(model, mesh):
        megatron(model, mesh)
        model[0][0].weight = nn.Parameter(change(model[0][0].weight))

    with fails(message):
        check_split(world, shard)


def test_a_module_that_every_rank_removes(world):
    with fails("no rank holds 1.0.weight"):
        check_split(world, lambda model, mesh: model.__delitem__(1))


def test_peers_that_shard_seeds_apart(world):
    def shard(model, mesh):
        megatron(model, mesh)
        torch.manual_seed(world.rank)

    check_split(world, shard)
    with fails(r"the dropout at .*programs.py:\d+ .* would draw different masks"):
        check_split(world, shard, model=partial(mlp, 0.5))


def test_dropout_under_a_forked_generator(world):
    class Forking(nn.Dropout):
        seed = 0

        def forward(self, x):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                return super().forward(x)

    def model():
        return nn.Sequential(nn.Sequential(nn.Linear(4, 6), Forking(), nn.Linear(6, 4)))

    def shard(model, mesh):
        megatron(model, mesh)
        model[0][1].seed = world.rank

    check_split(world, shard, model=model)


def test_dropout_is_replayed_in_a_checkpoint_and_on_zeros(world):
    def model():
        (built := Gated()).both.weight.detach().zero_(), built.both.bias.detach().zero_()
        built.forward = lambda x: built.down(
            built.drop(built.both(x)[:, : built.down.weight.size(1)])
        )
        return built

    def shard(model, mesh):
        model.both, model.down = Columns(model.both, mesh, fused=2), Rows(model.down, mesh)

    def run(model, batch):
        mse(partial(checkpoint, model, use_reentrant=False), batch).backward()

    check_split(world, shard, model=model, run=run)


def check_pipeline(world, shard, **options):
    options = {"run": partial(step, world), "mesh": {"pp": 2}, "data_parallel": (), **options}
    return check(world, shard, **options)


@pytest.mark.parametrize(
    ("schedule", "stages"),
    [
        ("GPipe", 2),
        ("1F1B", 2),
        ("Interleaved1F1B", 4),
        ("LoopedBFS", 4),
        ("InterleavedZeroBubble", 4),
    ],
)
def test_a_pipeline_under_each_schedule(world, schedule, stages):
    shard = pipeline(world, getattr(pipelining, f"Schedule{schedule}"), microbatches=4)

    parity = check_pipeline(world, shard, model=partial(mlp, 0.3, stages))

    assert math.isnan(parity.losses[0]) and parity.not_compared == ["the loss, because of `run`"]


def test_a_pipeline_that_does_not_divide(world):
    with fails("4 is the number of microbatches"):
        check_pipeline(world, pipeline(world, microbatches=4, scale_grads=False))


def test_the_first_wrong_activation_is_found_across_stages(world):
    def shard(model, mesh):
        model[0][1].register_forward_hook(lambda module, args, output: output * 1.01)
        return pipeline(world)(model, mesh)

    with fails("rank 0: output 0 of 0.1 is wrong"):
        check_pipeline(world, shard)


@FAULTY
@pytest.mark.parametrize("removes", [True, False], ids=["removed", "returned"])
def test_a_pipeline_by_hand_with_a_weight_tied_across_stages(world, faulty, removes):
    def model():
        layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        layers[2].weight = layers[0].weight
        return layers

    def shard(model, mesh):
        if not removes:
            return model[1:] if world.rank else model[:1]
        del model[slice(0, 1) if world.rank else slice(1, 3)]  # The rest are numbered anew.

    def run(stage, batch):
        passed = torch.empty_like(batch[0])
        if world.rank == 0:
            dist.send((output := stage(batch[0])).detach(), 1)
            dist.recv(passed, 1)
            output.backward(passed)
        else:
            dist.recv(passed, 0)
            mse(stage, (passed.requires_grad_(), batch[1])).backward()
            dist.send(passed.grad, 0)
        if not faulty:
            dist.all_reduce(stage[-1].weight.grad)

    with fails(
        "replicas disagree along .*'pp'.*their sum is right.*0.weight is tied to 2.weight", faulty
    ):
        check_pipeline(world, shard, model=model, run=run)


@pytest.mark.world(size=8)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_pipeline_with_fsdp2_and_tensor_parallelism(world, dtype):
    def shard(model, mesh):
        stage = model[mesh["pp"].get_local_rank()]
        parallelize_module(stage, mesh["tp"], PLAN)
        fully_shard(
            stage, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, None, torch.float32)
        )
        return pipeline(world)(model, mesh)

    mesh = {"pp": 2, "dp": 2, "tp": 2}
    check_pipeline(world, shard, model=partial(mlp, 0.3), mesh=mesh, data_parallel="dp", steps=2)


class Attention(nn.Linear):
    """With `gather`, a rank has its own queries, and gets the others' keys and values."""

    gather = staticmethod(lambda x: x)

    def forward(self, x):
        query, rest = F.dropout(super().forward(x), 0.2).split([4, 8], -1)
        return F.scaled_dot_product_attention(query, *self.gather(rest).chunk(2, -1))


@FAULTY
def test_context_parallelism_with_tokens_dealt_in_turn(world, faulty):
    def shard(model, mesh):
        if not faulty:
            model[0].gather = lambda x: torch.cat(differentiable.all_gather(x.contiguous()), 1)
        return ddp()(model, mesh)

    def run(wrapper, batch):
        mse(wrapper, [tensor[:, world.rank :: 2] for tensor in batch]).backward()

    with fails("output 0 of 0 is wrong", faulty):
        check_split(
            world,
            shard,
            model=lambda: nn.Sequential(Attention(4, 12), nn.Linear(4, 4)),
            batch=lambda index: (torch.randn(2, 6, 4), torch.randn(2, 6, 4)),
            run=run,
        )


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = (
            nn.Linear(4, 2),
            nn.ModuleList(nn.Linear(4, 4) for _ in range(2)),
        )

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        order, counts = choice.argsort(), choice.bincount(minlength=2)
        return self.apply_experts(x[order], counts)[order.argsort()] * weight[:, None]

    def apply_experts(self, tokens, counts):
        return torch.cat(
            [e(own) for e, own in zip(self.experts, tokens.split(counts.tolist()), strict=True)]
        )


@FAULTY
def test_expert_parallelism(world, faulty):
    def shard(model, mesh):
        del model.experts[1 - world.rank]
        model.router = ddp()(model.router, mesh)

        def apply_experts(tokens, counts):
            dist.all_to_all_single(theirs := torch.empty_like(counts), counts)
            sizes = theirs.tolist(), counts.tolist()
            received = tokens.new_empty(sum(sizes[0]), 4)
            output = model.experts[0](differentiable.all_to_all_single(received, tokens, *sizes))
            return differentiable.all_to_all_single(torch.empty_like(tokens), output, *sizes[::-1])

        model.apply_experts = apply_experts
        for parameter in () if faulty else model.experts.parameters():
            parameter.register_hook(lambda gradient: gradient / 2)

    with fails(
        r"the gradient of experts.\d.weight.*2 is the size of the mesh dimension 'ep'", faulty
    ):
        check(world, shard, Experts, mesh={"ep": 2})


@FAULTY
def test_a_contrastive_loss(world, faulty):
    def loss(model, batch):
        queries, keys = map(model, batch)
        keys = torch.cat(
            differentiable.all_gather(keys.detach() if faulty and world.size > 1 else keys)
        )
        labels = torch.arange(len(queries), device=keys.device) + dist.get_rank() * len(queries)
        return F.cross_entropy(queries @ keys.T, labels)

    with fails(
        "the gradient of .*no activation or loss was found wrong.*passes no gradient back", faulty
    ):
        check(world, ddp(), loss=loss, global_batch=True)


def test_batch_norm_on_a_part_of_the_global_batch(world):
    with fails("output 0 of 1 is wrong.*use SyncBatchNorm"):
        check(
            world,
            ddp(),
            lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
            global_batch=True,
        )


def test_batches_of_different_lengths_are_joined_by_a_function(world):
    def batch(index):
        return [torch.randn(4) for _ in range(2 + index)]

    def loss(model, rows):
        return model(torch.stack(rows)).square().sum() * dist.get_world_size()

    check(
        world, ddp(), batch=batch, loss=loss, global_batch=lambda all: [r for b in all for r in b]
    )
    with pytest.raises(ValueError, match="cannot join the batches along dimension 0"):
        check(world, ddp(), batch=batch, loss=loss, global_batch=True)


@FAULTY
def test_a_scheduler_and_a_wrong_learning_rate(world, faulty):
    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, lr=0.1)
        decay = 0.25 if faulty and hasattr(parameters[0], "placements") else 0.5
        return sgd, torch.optim.lr_scheduler.ExponentialLR(sgd, decay)

    with fails(
        "step 2.*moved 0.5 times as far.*gradient was right, but its learning rate is 0.025.* is 0.05",
        faulty,
    ):
        check(world, optimizer=optimizer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mesh": {"dp": -1, "tp": 3}}, "does not fit a world of 2 ranks"),
        ({"mesh": (2,)}, "mesh must be a dict"),
        (
            {"mesh": {"dp": 2}, "data_parallel": "pd"},
            "unknown mesh dimension 'pd'.*Choose from: dp",
        ),
        ({"data_parallel": 0}, "data_parallel is a name"),
        ({"data_parallel": ()}, "pass `shard`"),
        ({"run": mse}, "`run` left no gradient on any rank"),
        ({"run": mse, "shard": ddp()}, "`run` left no gradient on any rank"),
        ({"run": 3}, "run must be a function"),
        ({"global_batch": "yes"}, "global_batch is True, False, or a function"),
        (
            {"global_batch": True, "batch": lambda i: [torch.ones(2, 4 + i)] * 2},
            r"float32\[any, 5\]",
        ),
        ({"optimizer": list}, "must return an optimizer"),
        (
            {
                "shard": megatron,
                "data_parallel": (),
                "batch": lambda i: [torch.ones(4) * dist.get_rank()] * 2,
            },
            r"batch\(0\) gave different data to rank 0 and rank 1",
        ),
    ],
    ids=[
        "size",
        "tuple",
        "name",
        "number",
        "default",
        "idle",
        "idle_ddp",
        "run",
        "word",
        "join",
        "list",
        "peers",
    ],
)
def test_bad_arguments_are_explained_on_every_rank(world, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(world, **arguments)


def test_a_pipeline_needs_run(world):
    with pytest.raises(ValueError, match="so pass `run`"):
        check_pipeline(world, pipeline(world), run=None)
