"""Cross entropy on logits that stay split by class."""

import pytest
import torch
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support.placements import assert_is, named, placed
from shardcheck_suites.support.releases import known_bug, since

pytestmark = pytest.mark.world(size=3, needs="coalesced_gather")


def check(world, shape, scale=1, has_weights=False, ignore_index=2, **options):
    __tracebackhide__ = True
    logits = (torch.randn(shape) * scale).requires_grad_()
    labels, weights = torch.randint(shape[1], (shape[0], *shape[2:])), torch.rand(shape[1]) + 0.5
    labels[1] = ignore_index
    options["ignore_index"] = ignore_index
    ours = placed(logits.detach(), world.mesh(), named("S1")).requires_grad_()
    expected = functional.cross_entropy(logits, labels, weights if has_weights else None, **options)
    expected.square().sum().backward()

    with loss_parallel(), record_collectives() as trace:
        given = weights.to(world.device) if has_weights else None
        loss = functional.cross_entropy(ours, labels.to(world.device), given, **options)
        loss.square().sum().backward()

    assert_matches(loss, expected, "the loss")
    assert ours.grad.placements == ours.placements
    assert_is(world, ours.grad, logits.grad, "the gradient")
    assert {call.op for call in trace} == {"all_reduce"}


@pytest.mark.parametrize(
    "reduction", [pytest.param("mean", marks=pytest.mark.smoke), "sum", "none"]
)
@pytest.mark.parametrize("has_weights", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("shape", [(8, 6), (8, 7), (3, 8, 5)], ids=["even", "uneven", "sequence"])
def test_it_equals_the_loss_on_all_classes(world, reduction, has_weights, shape):
    check(world, shape, has_weights=has_weights, reduction=reduction)


@pytest.mark.parametrize(
    "has_weights",
    [False, pytest.param(True, marks=known_bug("weighted-ignored-label", RuntimeError))],
    ids=["plain", "weighted"],
)
def test_the_ignored_label_need_not_be_a_class(world, has_weights):
    check(world, (8, 7), has_weights=has_weights, ignore_index=-100)


@known_bug("image-loss-order")
def test_each_pixel_of_an_image_has_its_label(world):
    check(world, (3, 8, 2, 2))


@known_bug("empty-class-shard", raises=None)
@pytest.mark.world(size=4)
def test_a_rank_may_have_no_class(world):
    check(world, (4, 3))


@since("2.13", "redistribution of the loss's gradient")
def test_the_gradient_of_each_samples_loss_may_arrive_split(world):
    mesh, logits = world.mesh(), torch.randn(6, 7, requires_grad=True)
    labels, gradient = torch.randint(7, (6,)), torch.randn(6)
    functional.cross_entropy(logits, labels, reduction="none").backward(gradient)
    ours = placed(logits.detach(), mesh, named("S1")).requires_grad_()
    with loss_parallel():
        losses = functional.cross_entropy(ours, labels.to(world.device), reduction="none")
        losses.backward(placed(gradient, mesh, named("S0")))
    assert_is(world, ours.grad, logits.grad)


def test_one_sample_needs_no_batch_dimension(world):
    logits, label = torch.randn(7, requires_grad=True), torch.tensor(5)
    functional.cross_entropy(logits, label).backward()
    ours = placed(logits.detach(), world.mesh(), named("S0")).requires_grad_()
    with loss_parallel():
        functional.cross_entropy(ours, label.to(world.device)).backward()
    assert_is(world, ours.grad, logits.grad)


def test_large_logits_do_not_overflow(world):
    check(world, (8, 7), scale=200)


def test_logits_that_are_split_otherwise_are_refused(world):
    logits = placed(torch.randn(6, 6), world.mesh(), named("S0"))
    with loss_parallel(), pytest.raises(ValueError, match=r"[Ss]hard"):
        functional.cross_entropy(logits, torch.zeros(6, dtype=torch.long, device=world.device))


def test_outside_its_context_the_logits_are_gathered_again(world):
    with loss_parallel():
        pass
    logits = placed(whole := torch.randn(2, 6), world.mesh(), named("S1"))
    with record_collectives() as trace:
        assert_matches(logits.log_softmax(1).full_tensor(), whole.log_softmax(1))
    assert not trace.of("all_reduce")
