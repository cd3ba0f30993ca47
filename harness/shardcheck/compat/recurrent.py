"""The kernels of `nn.LSTM` and its like, which draw the dropout between their layers inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

KERNELS = [(torch._VF, name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]


def layer_by_layer(kernel: Callable[..., Any], input: torch.Tensor, *args: Any) -> Any:
    """The same result, with a call of `dropout` that can be given a mask."""
    packed = int(isinstance(args[2], list))  # The batch sizes then come first.
    state, weights, has_bias, layers, rate, training, *rest = args[packed:]
    if not (rate and training):
        return kernel(input, *args)
    each, finals = len(weights) // layers, []
    for layer in range(layers):
        own = torch.utils._pytree.tree_map(lambda s, at=layer: s.chunk(layers)[at], state)
        arguments = own, weights[layer * each :][:each], has_bias, 1, 0.0, training, *rest
        dropped = functional.dropout(input, rate) if layer else input
        input, *final = kernel(dropped, *args[:packed], *arguments)
        finals.append(final)
    return input, *map(torch.cat, zip(*finals, strict=True))
