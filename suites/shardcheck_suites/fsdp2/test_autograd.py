import collections
import copy
from functools import partial

import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from shardcheck import assert_matches
from shardcheck_suites.support.models import MLP, Model, Stack
from shardcheck_suites.support.releases import RELEASE, feature, since
from shardcheck_suites.support.training import (
    batches,
    by_block,
    by_child,
    shard_blocks,
    step,
    train,
    with_reference,
)

FOR_PINNED_GRADIENTS = ["pinned_memory", *["stream_order"] * (Version(RELEASE) < Version("2.13"))]
"""Before 2.13 a hook races with its gradient's download, which a real device wins or loses."""


class Fork(Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 7), nn.Linear(5, 7)

    def forward(self, x, both=True):
        return (self.first(x), self.second(x)) if both else (self.first(x),)


@pytest.mark.covers(
    "test_fully_shard_autograd.py::TestFullyShardAutograd::test_unused_forward_output"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_an_output_that_the_loss_stops_using(world, reshard):
    def shard(model, mesh):
        for module in (model.first, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)

    def loss(model, numbered):
        step, batch = numbered
        first, second = model(batch)
        return (first * second if step == 1 else first.square()).mean()

    train(world, Fork, shard, loss, numbered=True)


@pytest.mark.covers(
    "test_fully_shard_autograd.py::TestFullyShardAutograd::test_unused_forward_module"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, False, 2])
def test_a_unit_that_never_runs_gets_no_gradient(world, reshard):
    def loss(model, batch):
        return model(batch, both=False)[0].square().mean()

    model = train(world, Fork, by_child(reshard_after_forward=reshard), loss).model

    assert model.second.weight.grad is None


@feature("set_reduce_scatter_unused_params")
@pytest.mark.parametrize("recurse", [True, False])
def test_unused_parameters_can_be_reduced_as_zeros(world, recurse):
    model = Stack(depth=1)
    for owner in (model, model.blocks[0]):
        owner.spare = nn.Parameter(torch.ones(3))
    model.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
    shard_blocks(model, world.mesh())
    model.set_reduce_scatter_unused_params(True, **({} if recurse else {"recurse": False}))

    step(world, model)

    assert_matches(model.spare.grad, torch.zeros(3))
    assert (model.blocks[0].spare.grad is not None) == recurse
    assert model.frozen.grad is None


Pair = collections.namedtuple("Pair", "tensor constant")
CONTAINERS = {
    "list": (lambda x: [x], lambda box: box[0]),
    "tuple": (lambda x: (x,), lambda box: box[0]),
    "namedtuple": (lambda x: Pair(x, torch.ones(1)), lambda box: box.tensor),
    "dict": (lambda x: {"x": x, "name": "text"}, lambda box: box["x"]),
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Boxed(Model):
    def __init__(self, pack, unpack):
        super().__init__()
        self.pack, self.unpack = Apply(pack), Apply(unpack)
        self.blocks = nn.ModuleList(
            nn.Sequential(Apply(unpack), MLP(), Apply(pack)) for _ in range(3)
        )

    def forward(self, x):
        box = self.pack(x)
        for block in self.blocks:
            box = block(box)
        return self.unpack(box)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_autograd.py::TestFullyShardAutograd::test_nontensor_activations"
)
@pytest.mark.parametrize("container", CONTAINERS)
def test_activations_travel_in_containers(world, container):
    def shard(model, mesh):
        for module in (model.pack, model.unpack):
            fully_shard(module, mesh=mesh)
        shard_blocks(model, mesh)

    trace = train(world, partial(Boxed, *CONTAINERS[container]), shard).traces[-1]

    assert trace.of("reduce_scatter").units == ["blocks.2", "blocks.1", "blocks.0"]


@pytest.mark.world(min_size=2)
def test_an_activation_passed_by_keyword_triggers_the_reduction(world):
    class ByKeyword(Stack):
        def forward(self, x):
            return self.blocks[1](x=self.blocks[0](x=self.stem(x)))

    trace = train(world, partial(ByKeyword, depth=2), by_block()).traces[-1]

    assert trace.of("reduce_scatter").units == ["blocks.1", "blocks.0", "root"]


def test_the_gradient_of_the_batch_is_this_ranks_own(world):
    model = Stack()
    reference, batch = copy.deepcopy(model).double(), batches(world, model)[world.rank]
    ours, theirs = (
        batch.to(world.device, copy=True).requires_grad_(),
        batch.double().requires_grad_(),
    )

    shard_blocks(model, world.mesh()).loss(ours).backward()

    reference.loss(theirs).backward()
    assert_matches(ours.grad, theirs.grad)


def test_two_backwards_through_one_graph(world):
    def loss(model, batch):
        output = model(batch)
        output.mean().backward(retain_graph=True)
        output.square().mean().backward()
        return output.detach().mean()

    train(world, Stack, by_block(), loss)


@pytest.mark.covers(
    "test_fully_shard_autograd.py::TestFullyShardPostAccGradHookMultiThread::test_post_acc_grad_hook_runs"
)
def test_a_post_accumulate_hook_runs_once_with_the_reduced_gradient(world):
    model, batch, reference = with_reference(world, MLP())
    by_child()(model, world.mesh())
    seen = collections.defaultdict(list)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p, name=name: seen[name].append(p.grad.clone())
        )

    model.loss(batch).backward()

    for name, parameter in reference.named_parameters():
        [gradient] = seen[name]
        assert_matches(gradient, parameter.grad, name)


@pytest.mark.covers(
    "test_fully_shard_autograd.py::TestFullyShardPostAccGradHookMultiProcess::test_post_acc_grad_hook_optim_parity"
)
@pytest.mark.parametrize(
    "offload",
    [
        pytest.param(None, id="resident"),
        pytest.param(False, id="pageable"),
        pytest.param(True, id="pinned", marks=pytest.mark.world(needs=FOR_PINNED_GRADIENTS)),
    ],
)
def test_stepping_in_hooks_equals_stepping_afterwards(world, offload):
    def stepper(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=1e-2, foreach=False)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)

        def step(*_):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

        return step

    options = {} if offload is None else {"offload_policy": CPUOffloadPolicy(pin_memory=offload)}
    original = Stack(depth=1)
    plain, hooked = (
        shard_blocks(copy.deepcopy(original), world.mesh(), **options) for _ in range(2)
    )
    step_plain = stepper(plain.parameters())
    for parameter in hooked.parameters():
        parameter.register_post_accumulate_grad_hook(stepper([parameter]))

    for _ in range(3):
        batch = batches(world, original)[world.rank].to(world.device)
        losses = [model.loss(batch) for model in (plain, hooked)]
        for loss in losses:
            loss.backward()
        step_plain()
        assert torch.equal(*losses)

    for ours, theirs in zip(hooked.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())


@since("2.13", "warning about outputs that are views")
def test_an_output_that_is_a_view_is_warned_about(world, recwarn):
    model = fully_shard(nn.Linear(5, 3), mesh=world.mesh())

    model(torch.ones(2, 5, device=world.device))
    assert not [warning for warning in recwarn if "view" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"\(FSDPLinear\) returned a view tensor"):
        model(torch.ones(2, 2, 5, device=world.device))
