"""The plain assertions, on tensors of every kind. No process is started."""

import math

import pytest
import torch
from torch import nn, tensor

from shardcheck import ParityError, assert_gradients_match, assert_matches

MASKS = [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4]


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_must_be_matched_and_widens_no_tolerance(mask):
    reference = tensor([mask, 1, 2], dtype=torch.float64)

    assert_matches(reference.float(), reference)
    for wrong in ([0, 99, -7], [mask, 1.001, 2], [0, 1, 2], [-mask, 1, 2], [math.nan, 1, 2]):
        with pytest.raises(ParityError):
            assert_matches(tensor(wrong, dtype=torch.float32), reference)


def test_a_finite_mask_may_be_rounded_and_large_values_are_no_masks():
    assert_matches(tensor([-1e9, 1]).bfloat16(), tensor([-1e9, 1]))
    assert_matches(tensor([-1e6, 5e4, 1.0]), tensor([-1e6, 5e4, 0.0]))


def test_nan_matches_nothing():
    with pytest.raises(ParityError, match="not finite, in the unsharded model too"):
        assert_matches(tensor([math.nan]), tensor([math.nan]))


@pytest.mark.parametrize("exact", [True, False])
def test_large_integers_are_told_apart(exact):
    assert_matches(tensor([2**60 + 1]), tensor([2**60 + 1]), exact=exact)
    with pytest.raises(ParityError, match=f"got {2**60 + 1}, expected {2**60}"):
        assert_matches(tensor([2**60 + 1]), tensor([2**60]), exact=exact)


def test_complex_tensors_get_the_tolerance_of_their_parts():
    reference = tensor([1 + 2j, 0.1 - 0.3j], dtype=torch.complex128)

    assert_matches(reference.to(torch.complex64), reference)
    for wrong in (reference * 1.001, reference.conj(), reference.real):
        with pytest.raises(ParityError, match="is wrong"):
            assert_matches(wrong, reference)


def trained(*widths):
    model = nn.Sequential(*(nn.Linear(width, width) for width in widths))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ((), "the model has no parameter 0.weight"),
        ((2,), "the model has no parameter 1.weight"),
        ((2, 2, 2), "2.weight has a gradient, unlike the reference"),
    ],
)
def test_every_gradient_on_either_side_is_compared(widths, message):
    assert_gradients_match(trained(2, 2), trained(2, 2))
    with pytest.raises(ParityError, match=message):
        assert_gradients_match(trained(*widths), trained(2, 2))


def test_a_gradient_that_overflows_on_both_sides_fails():
    model, reference = trained(2), trained(2)
    model[0].bias.grad = reference[0].bias.grad = tensor([math.inf, 1])

    with pytest.raises(ParityError, match="not finite"):
        assert_gradients_match(model, reference)
