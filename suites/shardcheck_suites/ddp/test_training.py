import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from shardcheck import assert_gradients_match, assert_matches, check_parity, record_collectives
from shardcheck_suites.support.models import MLP, Model, Stack, Transformer
from shardcheck_suites.support.releases import option
from shardcheck_suites.support.training import host_backward, train, with_reference

TINY_BUCKETS = {"bucket_cap_mb": 1e-4}


def ddp(**options):
    return lambda model, mesh: DistributedDataParallel(model, **options)


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def newer(**options):
    name = next(iter(options))
    return pytest.param(options, id=name, marks=option(DistributedDataParallel, name))


def reduced(trace):
    return [call.shapes[0][0] for call in trace.of("all_reduce")]


@pytest.mark.world(size=[2, 3])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="default", marks=pytest.mark.smoke),
        pytest.param(TINY_BUCKETS, id="tiny_buckets"),
        pytest.param({"gradient_as_bucket_view": True, **TINY_BUCKETS}, id="views"),
        pytest.param({"static_graph": True}, id="static"),
        pytest.param({"find_unused_parameters": True}, id="searching"),
        newer(batched_grad_copy=True),
        newer(bucket_cap_mb_list=[1, 2]),
        newer(skip_all_reduce_unused_params=True, find_unused_parameters=True),
    ],
)
def test_gradients_are_averaged(world, options):
    train(world, Stack, ddp(**options), loss_of)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["bfloat16", "float64"])
@pytest.mark.world(needs=["bf16", "float64"])
def test_parameters_of_two_dtypes_go_to_separate_buckets(world, dtype):
    class Mixed(MLP):
        def forward(self, x):
            return self.down(self.up(x).tanh().to(self.down.weight.dtype)).to(x.dtype)

    def model():
        (built := Mixed()).down.to(dtype)
        return built

    trace = train(world, model, ddp(), loss_of).traces[-1]
    assert len({call.dtype for call in trace.of("all_reduce")}) == 2


def test_some_gradients_can_be_reduced_late_and_together(world):
    model, batch, reference = with_reference(world, MLP())
    late = list(model.to(world.device).down.named_parameters("down"))
    wrapper = DistributedDataParallel(
        model,
        device_ids=None if world.device.type == "cpu" else [world.device],
        delay_all_reduce_named_params=late,
        param_to_hook_all_reduce=model.up.weight,
    )
    with record_collectives() as trace:
        loss_of(wrapper, batch).backward()
    dist.barrier()  # DDP never waits for the late reduction.
    world.backend.synchronize()
    assert reduced(trace) == [7 * 5 + 5, 5 * 7 + 7]
    assert_gradients_match(model, reference)


def test_tied_weights_are_reduced_once(world):
    def loss(model, tokens):
        return model(tokens).logsumexp(-1).mean()

    result = train(world, partial(Transformer, tied=True), ddp(), loss)
    assert sum(reduced(result.traces[-1])) == sum(p.numel() for p in result.model.parameters())


@pytest.mark.world(min_size=2)
def test_a_sparse_gradient_is_averaged(world):
    model = nn.Embedding(5, 3, sparse=world.device.type == "cpu").to(world.device)
    wrapper = DistributedDataParallel(model)
    wrapper(torch.tensor([world.rank, 4], device=world.device)).sum().backward()
    assert_matches(
        model.weight.grad.to_dense(), torch.tensor([0.5, 0.5, 0, 0, 1])[:, None].expand(5, 3)
    )


def test_buckets_follow_the_cap_and_the_order_of_backward(world):
    layers = nn.Sequential(*(nn.Linear(16, n, False) for n in (16, 16, 16, 32)))
    model = DistributedDataParallel(layers.to(world.device), bucket_cap_mb=2048 / 2**20)
    for _ in range(3):
        with record_collectives() as trace:
            model(torch.ones(2, 16, device=world.device)).sum().backward()
    assert reduced(trace) == [512, 512, 256]


@pytest.mark.parametrize("is_view", [False, True])
def test_gradients_are_views_of_the_bucket_only_if_asked(world, is_view):
    model = DistributedDataParallel(MLP().to(world.device), gradient_as_bucket_view=is_view)
    loss_of(model, torch.ones(2, 5, device=world.device)).backward()
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) == (
        1 if is_view else 4
    )


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}], ids=["copies", "views"]
)
def test_no_sync_accumulates_and_reduces_once(world, options):
    def run(model, batch):
        first, second, last = batch[:1], batch[1:2], batch[2:]
        with model.no_sync(), record_collectives() as held:
            (loss_of(model, first) / 4).backward()
            with model.no_sync():
                pass
            (loss_of(model, second) / 4).backward()
        assert not held.of("all_reduce")
        (loss_of(model, last) / 2).backward()

    train(world, Stack, ddp(**options), loss_of, run=run)


@pytest.mark.parametrize("syncs", [True, False])
def test_every_rank_starts_from_the_first_ones_values(world, syncs):
    models = [MLP(buffer=True) for _ in range(world.size)]
    wrapper = DistributedDataParallel(
        copy.deepcopy(models[world.rank]).to(world.device), init_sync=syncs
    )
    for name, expected in models[0 if syncs else world.rank].state_dict().items():
        assert_matches(wrapper.module.state_dict()[name], expected, name, exact=True)


@pytest.mark.parametrize("broadcasts", [True, False])
def test_buffers_come_from_the_first_rank_before_each_forward(world, broadcasts):
    model = MLP(buffer=True).to(world.device)
    wrapper = DistributedDataParallel(model, broadcast_buffers=broadcasts)
    for step in range(3):
        model.shift = torch.full_like(model.shift, 10 * step + world.rank)
        loss_of(wrapper, torch.ones(2, 5, device=world.device)).backward()
        assert model.shift.tolist() == [10 * step + (0 if broadcasts else world.rank)] * 5


@option(DistributedDataParallel, "forward_sync_buffers")
def test_buffers_can_come_from_the_first_rank_at_the_start_alone(world):
    model = MLP(buffer=True).to(world.device)
    model.shift.fill_(world.rank)
    wrapper = DistributedDataParallel(model, forward_sync_buffers=False)
    model.shift += 10 * world.rank
    wrapper(torch.ones(2, 5, device=world.device))
    assert model.shift.tolist() == [10 * world.rank] * 5


def test_evaluation_communicates_only_once(world):
    wrapper = DistributedDataParallel(MLP(buffer=True).to(world.device))
    x = torch.ones(2, 5, device=world.device)
    loss_of(wrapper, x).backward()
    counts = []
    for _ in range(3):
        with torch.no_grad(), record_collectives() as trace:
            wrapper.eval()(x)
        counts.append(len(trace))
    assert (counts, wrapper.module.training) == ([1, 0, 0], False)


class Branches(Model):
    """The batch chooses one of two layers. A third is never used."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(MLP() for _ in range(3))

    def forward(self, x, choice=None):
        return {"nested": [self.layers[int(x[0, 0] > 0) if choice is None else choice](x)]}


@pytest.mark.world(size=3)
@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True, **TINY_BUCKETS}], ids=["one_bucket", "many"]
)
def test_parameters_that_some_ranks_do_not_use(world, options):
    def loss(model, batch):
        return model(batch)["nested"][0].square().mean()

    result = train(world, Branches, ddp(find_unused_parameters=True, **options), loss, steps=4)
    assert all(parameter.grad is None for parameter in result.model.layers[2].parameters())


def test_an_unused_parameter_is_refused_unless_it_is_searched_for(world):
    wrapper, x = (
        DistributedDataParallel(Branches().to(world.device)),
        torch.ones(2, 5, device=world.device),
    )
    wrapper(x)["nested"][0].sum().backward()
    with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
        wrapper(x)


def test_a_static_graph_may_skip_a_layer_and_recompute_another_twice(world):
    class Twice(Branches):
        def forward(self, x):
            x = self.layers[1](x)
            for _ in range(2):
                x = checkpoint(self.layers[0], x, use_reentrant=True)
            return x

    train(world, Twice, ddp(static_graph=True), loss_of)


def test_a_frozen_parameter_is_not_reduced(world):
    def model():
        (built := MLP()).up.requires_grad_(False)
        return built

    assert reduced(train(world, model, ddp(), loss_of).traces[-1]) == [7 * 5 + 5]


@pytest.mark.world(size=4)
@pytest.mark.parametrize("given", ["process_group", "device_mesh"])
def test_only_the_given_ranks_are_averaged(world, given):
    model, data = MLP(), [torch.randn(4, 5) for _ in range(4)]
    reference, line = copy.deepcopy(model).double(), world.mesh(outer=2, inner=2)["outer"]
    host_backward(reference, data[world.rank % 2 :: 2])
    group = line if given == "device_mesh" else line.get_group()
    wrapper = DistributedDataParallel(model.to(world.device), **{given: group})
    loss_of(wrapper, data[world.rank].to(world.device)).backward()
    assert_gradients_match(model, reference)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_of_the_wrapper_still_reduces(world, clone):
    model, batch, reference = with_reference(world, MLP())
    twin = clone(DistributedDataParallel(model.to(world.device)))
    loss_of(twin, batch).backward()
    assert_gradients_match(twin.module, reference)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.world(needs="device_memory")
def test_arguments_are_moved_to_the_named_device(world):
    model, batch, reference = with_reference(world, MLP())
    wrapper = DistributedDataParallel(model.to(world.device), device_ids=[world.device])
    (wrapper(x=batch.cpu()) - 1).square().mean().backward()
    assert_gradients_match(model, reference)


@pytest.mark.world(needs="device_memory")
def test_synchronised_batch_norm_uses_all_ranks_samples(world):
    def model():
        return nn.Sequential(nn.Linear(5, 3), nn.SyncBatchNorm(3), nn.Linear(3, 2))

    check_parity(
        world,
        model,
        lambda index: torch.randn(2 + index, 5),
        lambda m, x: m(x).tanh().sum() * dist.get_world_size(),
        ddp(),
        global_batch=True,
    )


def test_synchronised_batch_norm_is_refused_on_the_host(world):
    with pytest.raises(ValueError, match="SyncBatchNorm layers only work with"):
        DistributedDataParallel(
            nn.SyncBatchNorm(3), init_sync=False, process_group=dist.new_group(backend="gloo")
        )


def test_what_cannot_be_replicated_is_refused(world):
    with pytest.raises(RuntimeError, match="doesn't have any parameter that requires a gradient"):
        DistributedDataParallel(MLP().to(world.device).requires_grad_(False))
    with pytest.raises(RuntimeError, match="uninitialized parameters"):
        DistributedDataParallel(nn.LazyLinear(3, device=world.device))
    with pytest.raises(ValueError, match="can only be None or contain a single element"):
        DistributedDataParallel(MLP().to(world.device), device_ids=[0, 1])
    with pytest.raises(RuntimeError, match="Cannot specify both"):
        DistributedDataParallel(
            MLP().to(world.device), process_group=world.group, device_mesh=world.mesh()
        )
