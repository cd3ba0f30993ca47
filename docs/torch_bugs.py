"""Reproductions of the bugs in torch-bugs.md, with torch alone: CPU ranks over gloo.

    python docs/torch_bugs.py [NAME ...]

Each function raises, or hangs, on a release that has the bug, and returns on one that does not.
"""

import copy
import dataclasses
import multiprocessing
import os
import sys
import tempfile
import warnings
from queue import Empty

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook, quantization_hooks
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    _random,
    distribute_tensor,
    experimental,
    parallel,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

BUGS = {}
BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)


def bug(ranks=2):
    def register(function):
        BUGS[function.__name__.replace("_", "-")] = function, ranks

    return register


def shard(module, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)


def model(forward, **layers):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


def batch(*shape):
    return torch.ones(*shape or (2,), 4, requires_grad=True)


@bug()
def rank_branches():
    net = model(
        lambda self, x: (self.b if dist.get_rank() else self.a)(x),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
    )
    shard(net)(batch()).sum().backward()
    assert net.a.weight.grad is not None and net.b.weight.grad is not None, "a gradient is missing"


@bug()
def view_changed():
    net = shard(nn.Linear(4, 4))
    weight = net.weight
    net(torch.ones(2, 2, 4)).add_(1).sum().backward()
    assert weight.grad is not None, "the optimizer's weight has no gradient"


@bug()
def kept_tensor():
    net = shard(
        model(lambda self, x: vars(self).update(kept=self.a(x)) or self.kept * 2, a=nn.Linear(4, 4))
    )
    weight = net.a.weight
    net(torch.ones(2, 4))
    net.kept.sum().backward()
    assert weight.grad is not None, "the optimizer's weight has no gradient"


@bug()
def stale_root():
    net = shard(nn.Linear(4, 4, bias=False))
    weight = net.weight
    with torch.no_grad():
        net(batch())
        weight.zero_()
        assert not net(batch()).any(), "the forward used the old weight"


@bug(ranks=1)
def divided_twice():
    net = shard(nn.Linear(4, 4))
    net.set_gradient_divide_factor(10)
    net.set_force_sum_reduction_for_comms(True)
    net(batch(1)).sum().backward()
    assert_close(net.bias.grad.to_local(), torch.full((4,), 0.1))


@bug()
def local_infinity_norm():
    net = shard(nn.Linear(4, 2, bias=False))
    (net(batch(1)) * torch.tensor([1.0, 5.0])).sum().backward()
    assert nn.utils.clip_grad_norm_(net.parameters(), 1, float("inf")).item() == 5, (
        "the norm is local"
    )


@bug()
def empty_infinity_norm():
    net = shard(nn.Linear(4, 1))
    net(batch()).sum().backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1, float("inf"))


@bug()
def optimizer_read_steps():
    net = shard(nn.Linear(4, 4))
    get_optimizer_state_dict(net, optimizer := torch.optim.AdamW(net.parameters()))
    assert not any(state["step"] for state in optimizer.state.values()), "a step was counted"


@bug()
def repeated_shards():
    net = shard(nn.Linear(4, 4, device="meta")).to_empty(device="cpu")
    net.reset_parameters()
    assert len(net.weight.full_tensor().unique(dim=0)) == 4, "rows repeat"


@bug()
def host_random_factory():
    torch.distributed.tensor.rand(4, device_mesh=line(), placements=[Shard(0)])


@bug()
def padding_row():
    net = shard(nn.Embedding(7, 4, padding_idx=3, device="meta")).to_empty(device="cpu")
    net.reset_parameters()
    assert not net.weight.full_tensor()[3].any(), "the padding row is not zero"


@bug()
def gradient_penalty():
    net, x = shard(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))), batch()
    torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().sum().backward()


@bug()
def member_called_by_member():
    extra = model(
        lambda self, x, head: vars(self).update(kept=head(self.a(x))) or x, a=nn.Linear(4, 4)
    )
    net = model(
        lambda s, x: s.head(s.extra(s.norm(x), s.head)),
        norm=nn.LayerNorm(4),
        extra=extra,
        head=nn.Linear(4, 4),
    )
    shard([net.norm, net.extra, net.head])
    (shard(net)(batch()).sum() + extra.kept.sum()).backward()


@bug()
def thawed_dtype():
    net = shard(nn.Linear(4, 4).requires_grad_(False), mp_policy=BF16, reshard_after_forward=True)
    net(torch.ones(2, 4))
    net.reshard()
    net.requires_grad_()(batch()).sum().backward()
    assert net.weight.grad.to_local().dtype == torch.float32, "the gradient is not float32"


@bug()
def mixed_gradient_dtypes():
    net = model(lambda s, x, both: s.a(s.b(x) if both else x), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    shard(net, mp_policy=BF16)
    for is_last in (False, True):
        net.set_requires_gradient_sync(is_last)
        net(batch(), is_last).sum().backward()


@bug()
def inference_first():
    net = shard(nn.Linear(4, 4), reshard_after_forward=True)
    with torch.inference_mode():
        net(torch.ones(2, 4))
    net(batch()).sum().backward()


@bug(ranks=1)
def inference_one_shard():
    net = shard(nn.Linear(4, 4))
    with torch.inference_mode():
        net(torch.ones(2, 4))


def constructions(value, **options):
    built = []
    box = dataclasses.make_dataclass(
        "Box", ["x"], namespace={"__post_init__": lambda self: built.append(self)}
    )
    shard(model(lambda self, box: self.a(box.x), a=nn.Linear(4, 4)), **options)(box(value))
    assert len(built) == 1, f"the dataclass was constructed {len(built)} times"


@bug()
def dataclass_cast():
    constructions(torch.ones(2, 4), mp_policy=BF16)


@bug()
def dataclass_hook():
    constructions(batch())


@bug()
def compiled_autograd_root():
    net = shard(nn.Linear(4, 4))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        net(torch.ones(2, 4)).sum().backward()
    assert isinstance(net.weight.grad, DTensor), "the gradient was never reduced"


@bug(ranks=8)
def reshard_on_a_slice():
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "other"))["dp"]
    net = nn.Linear(4, 4)
    whole = copy.deepcopy(net)
    torch.manual_seed(dist.get_rank())
    fully_shard(net, mesh=mesh, reshard_after_forward=2)(x := batch()).sum().backward()
    assert_close(x.grad[0], whole.weight.sum(0))


@bug()
def empty_parameter():
    shard(nn.Sequential(nn.Linear(4, 0), nn.Linear(0, 4)))(batch()).sum().backward()


@bug()
def idle_unit_held_sync():
    net = model(
        lambda self, x: self.a(x), a=nn.Linear(4, 4), idle=shard(nn.Linear(4, 4), mp_policy=BF16)
    )
    shard(net, mp_policy=BF16).set_requires_gradient_sync(False)
    net(batch()).sum().backward()


@bug(ranks=4)
def columns_fewer_ranks():
    net = nn.Linear(4, 8, bias=False)
    whole = copy.deepcopy(net)
    shard(net, reshard_after_forward=2, shard_placement_fn=lambda _: Shard(1))(
        x := batch()
    ).sum().backward()
    assert_close(x.grad[0], whole.weight.sum(0))


@bug()
def gloo_average():
    dist.reduce_scatter_tensor(part := torch.zeros(1), torch.ones(2), dist.ReduceOp.AVG)
    assert part.item() == 1, "AVG gave the sum"


@bug()
def fsdp1_aliased_state():
    net = FullyShardedDataParallel(
        nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True
    )
    net(batch()).sum().backward()
    (optimizer := torch.optim.Adam(net.parameters())).step()
    state = FullyShardedDataParallel.optim_state_dict(net, optimizer)["state"]["weight"]
    assert not torch.equal(state["exp_avg"], state["exp_avg_sq"]), "exp_avg holds exp_avg_sq"


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@bug(ranks=4)
def split_backward_resharded():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    layers, rank = [nn.Linear(4, 4) for _ in range(4)], mesh["pp"].get_local_rank()
    whole, x = copy.deepcopy(nn.Sequential(*layers)), torch.randn(4, 4)
    nn.functional.mse_loss(whole(x), x).backward()
    own = [rank, 3 - rank]
    for n in own:
        fully_shard(layers[n], mesh=mesh["dp"], reshard_after_forward=True)
    group = mesh["pp"].get_group()
    stages = [pipelining.PipelineStage(layers[n], n, 4, "cpu", group=group) for n in own]
    schedule = pipelining.ScheduleZBVZeroBubble(stages, 4, nn.functional.mse_loss)
    schedule.step(*[x] * (rank == 0), target=x)
    for n in own:
        assert layers[n].weight.grad is not None, f"stage {n} has no gradient"
        assert_close(layers[n].weight.grad.full_tensor(), whole[n].weight.grad)


@bug()
def frozen_first_stage():
    stages, whole, inputs = two_stages()
    whole[0].requires_grad_(False)
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, 4, nn.functional.mse_loss)
    schedule.step(*inputs, target=torch.ones(4, 4))
    assert inputs or whole[1].weight.grad is not None, "stage 1 has no gradient"


@bug(ranks=3)
def warm_up_race():
    stage = pipelining.PipelineStage(nn.Linear(4, 4), dist.get_rank(), 3, "cpu")
    targets = [op.tensor for op in stage._get_init_p2p_neighbors_ops() if op.op is dist.irecv]
    assert len(targets) == len(set(targets)), "two receives write to one tensor at once"


def two_stages(wrap=lambda layer: layer):
    """This rank's stages of four, all the layers, and this rank's inputs."""
    layers = [nn.Linear(4, 4) for _ in range(4)]
    own = dist.get_rank(), dist.get_rank() + 2
    stages = [pipelining.PipelineStage(wrap(layers[n]), n, 4, "cpu") for n in own]
    return stages, nn.Sequential(*layers), [torch.arange(16.0).view(4, 4)] * (0 in own)


@bug()
def deferred_receives():
    stages, whole, inputs = two_stages()
    schedule = pipelining.ScheduleInterleavedZeroBubble(
        stages, 4, nn.functional.mse_loss, defer_pp_recv=True
    )
    reference, target = copy.deepcopy(whole), torch.ones(4, 4)
    nn.functional.mse_loss(reference(torch.arange(16.0).view(4, 4)), target).backward()
    schedule.step(*inputs, target=target)
    for stage in stages:
        assert_close(stage.submod.weight.grad, reference[stage.stage_index].weight.grad)


@bug()
def interleaved_ddp():
    alone, _ = dist.new_subgroups(1)
    stages, _, inputs = two_stages(
        lambda layer: DistributedDataParallel(layer, process_group=alone)
    )
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(*inputs, target=torch.ones(4, 4))


@bug()
def inferred_statistics():
    stage = pipelining.PipelineStage(norm := nn.BatchNorm1d(4), dist.get_rank(), 2, "cpu")
    pipelining.ScheduleGPipe(stage, 2).step(*[torch.randn(4, 4)] * stage.is_first)
    assert norm.num_batches_tracked == 2, "inferring shapes counted as a batch"


@bug(ranks=4)
def flattened_uneven_gather():
    (mesh := init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))._flatten()
    whole = torch.arange(1.0, 6)
    assert_close(distribute_tensor(whole, mesh, [Shard(0), Shard(0)]).full_tensor(), whole)


@bug()
def context_with_no_buffer():
    with experimental.context_parallel(line()):
        pass


@bug()
def sequence_parallel_thaws():
    norm = parallel.parallelize_module(
        nn.LayerNorm(4).requires_grad_(False), line(), parallel.SequenceParallel()
    )
    assert not norm.weight.requires_grad, "the frozen weight is trainable"


@bug(ranks=4)
def empty_vocabulary_shard():
    style = parallel.RowwiseParallel(input_layouts=Replicate())
    parallel.parallelize_module(nn.Embedding(5, 4), line(), style)(torch.zeros(2, dtype=torch.long))


@bug(ranks=4)
def empty_class_shard():
    logits = distribute_tensor(whole := torch.randn(3, 2), line(), [Shard(1)])
    with parallel.loss_parallel():
        loss = nn.functional.cross_entropy(logits, labels := torch.tensor([0, 1, 0]))
    assert_close(loss.full_tensor(), nn.functional.cross_entropy(whole, labels))


@bug()
def in_place_on_one_row():
    moment = distribute_tensor(torch.zeros(1, 4), line(), [Shard(0)])
    moment.lerp_(distribute_tensor(torch.ones(1, 4), line(), [Replicate()]), 0.1)


@bug(ranks=6)
def empty_strided_shard():
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    net = parallel.parallelize_module(nn.Linear(4, 7), mesh["tp"], parallel.ColwiseParallel())
    state = fully_shard(net, mesh=mesh["dp"]).state_dict()
    dcp.save(nn.Linear(4, 7).state_dict(), checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")


def split_loss_gradient(labels, *shape, **options):
    whole = torch.randn(shape, requires_grad=True)
    logits = distribute_tensor(whole.detach(), line(), [Shard(1)]).requires_grad_()
    nn.functional.cross_entropy(whole, labels, **options).backward()
    with parallel.loss_parallel():
        nn.functional.cross_entropy(logits, labels, **options).backward()
    assert_close(logits.grad.full_tensor(), whole.grad)


@bug()
def image_loss_order():
    split_loss_gradient(torch.arange(4).view(1, 2, 2), 1, 4, 2, 2)


@bug()
def weighted_ignored_label():
    split_loss_gradient(torch.tensor([1, -100]), 2, 4, weight=torch.ones(4))


@bug()
def padded_gradient_view():
    plan = parallel.ColwiseParallel(use_local_output=False)
    output = parallel.parallelize_module(nn.Linear(4, 6), line(), plan)(batch(2, 5))
    output.redistribute(placements=[Shard(1)]).full_tensor().square().sum().backward()


@bug()
def norm_of_a_sum():
    x = DTensor.from_local(torch.ones(4), line(), [Partial()]).requires_grad_()
    torch.linalg.vector_norm(x).full_tensor().backward()


@bug(ranks=4)
def twice_split_draws():
    """Only an accelerator's generator is offset, so this asks for the offset's size instead."""
    mesh = init_device_mesh("cpu", (2, 2))
    tensor = distribute_tensor(torch.ones(16), mesh, [Shard(0), Shard(0)])
    assert _random._calc_first_shard_size(tensor._spec) == [4], "shards run into the next draw"


@bug()
def v_schedule_forward():
    own = dist.get_rank(), 3 - dist.get_rank()
    stages = [pipelining.PipelineStage(nn.Linear(4, 4), n, 4, "cpu") for n in own]
    pipelining.ScheduleZBVZeroBubble(stages, 4).step(*[torch.ones(4, 4)] * (0 in own))


def hooked(state, hook):
    (net := DistributedDataParallel(nn.Linear(4, 4))).register_comm_hook(state, hook)
    for _ in range(3):
        net(batch()).sum().backward()


@bug()
def quantization_on_gloo():
    hooked(None, quantization_hooks.quantization_pertensor_hook)


@bug()
def batched_powersgd():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    hooked(state, powerSGD_hook.batched_powerSGD_hook)


@bug()
def zero_group_generator():
    net = nn.Linear(4, 4)
    zero = ZeroRedundancyOptimizer([{"params": net.parameters()}], torch.optim.SGD)
    assert zero.param_groups[0]["params"], "the optimizer holds no parameter"


@bug(ranks=1)
def zero_state_in_flight():
    """It needs a GPU, and has been seen only on a simulated one."""
    net = nn.Linear(8192, 8192, bias=False, device="cuda")
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, momentum=0.9)
    net.weight.grad = torch.ones_like(net.weight)
    zero.step()
    zero.consolidate_state_dict()
    assert zero.state_dict()["state"][0]["momentum_buffer"][-1, -1] == 1, "it has not arrived"


def run_rank(function, rank, size, store, outcomes):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    warnings.simplefilter("ignore")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.chdir(os.path.dirname(store))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    try:
        outcomes.put(function())
    except (Exception, dcp.CheckpointException) as error:
        outcomes.put(f"{type(error).__name__}: {' '.join(str(error).split())[:90]}")
    multiprocessing.Event().wait()  # Leaving would hand the other ranks an error.


def reproduce(function, size):
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=run_rank, args=(function, r, size, f"{folder}/store", outcomes))
            for r in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            return next(
                filter(None, (outcomes.get(timeout=30) for _ in ranks)), "not on this release"
            )
        except Empty:
            return "it hangs or crashes"
        finally:
            for process in ranks:
                process.kill()
                process.join()


if __name__ == "__main__":
    print(f"torch {torch.__version__}")
    for name in sys.argv[1:] or BUGS:
        print(f"{name}: {reproduce(*BUGS[name])}", flush=True)
