"""A batch and a loss for a model that came with neither."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardcheck.oracle.pytrees import tensors_in
from shardcheck.protocol.errors import CannotCheck


def guess_batch(model: nn.Module) -> Callable[[int], torch.Tensor]:
    """Makes up batches for a model, from the first layer that says what it takes."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            words = layer.num_embeddings
            return lambda rank: torch.randint(words, (4, 6))
        if shape := _shape_for(layer):
            return lambda rank: torch.randn(shape)
    raise CannotCheck("no batch can be guessed for this model; return (model, batch, loss)")


def _shape_for(layer: nn.Module) -> tuple[int, ...]:
    if isinstance(layer, nn.Linear):
        return (4, layer.in_features)
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return (4, layer.in_channels, *[32] * len(layer.kernel_size))
    if isinstance(layer, nn.MultiheadAttention):
        return (4, 6, layer.embed_dim)
    if isinstance(layer, nn.RNNBase):
        return (4, 6, layer.input_size)
    return ()


def call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def any_loss(output: Any) -> torch.Tensor:
    """The output's own loss, or else its distance from a fixed pattern."""
    if (loss := getattr(output, "loss", None)) is not None:
        return loss
    terms = []
    for tensor in tensors_in(output):
        if tensor.is_floating_point():
            # Not zero: the norm of a normalised output is constant, and has no gradient.
            pattern = torch.arange(tensor.numel(), dtype=torch.float32).sin().view(tensor.shape)
            terms.append((tensor - pattern.to(tensor.device)).square().mean())
    if not terms:
        raise CannotCheck(
            f"the model returns {type(output).__name__}, with no tensor to take a loss of"
        )
    return torch.stack(terms).sum()
