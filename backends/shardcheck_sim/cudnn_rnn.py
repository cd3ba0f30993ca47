"""A large recurrent layer in a dry run: cuDNN's one fused operator, which only allocates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck_sim import compat, recurrent

_SAVED = {"lstm": 5, "gru": 4, "rnn": 1}
_WORKSPACE = {"lstm": 7, "gru": 6, "rnn": 4}
"""The sizes of cuDNN's buffers, counted in sequences of hidden states.

The first is what each layer saves for backward, and the second what a call works in.
"""


def _unknown(like: Tensor, *shape: int) -> Tensor:
    torch.ops.sim.drop_values(made := like.new_empty(shape))
    return made


class _Fused(torch.autograd.Function):
    """The tensors are the input, the first states and the weights."""

    @staticmethod
    def forward(ctx: Any, kind: str, call: dict[str, Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        x, states = tensors[0], tensors[1 : 2 + (kind == "lstm")]
        directions, layers = 1 + call["bidirectional"], call["num_layers"]
        output = _unknown(x, *x.shape[:-1], directions * states[0].size(-1))
        finals = [_unknown(state, *state.shape) for state in states]
        sequence = x.shape[:-1].numel() * states[-1].size(-1) * directions
        between = (layers - 1) * (2 if call["dropout"] else 1)
        saved = x.new_empty(sequence * (_SAVED[kind] * layers + between) * call["train"])
        ctx.workspace = sequence * _WORKSPACE[kind] + x.numel() * (not x.is_contiguous())
        x.new_empty(ctx.workspace)
        ctx.save_for_backward(*tensors, output, saved)
        return output, *finals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [_unknown(tensor, *tensor.shape) for tensor in ctx.saved_tensors[:-2]]
        gradient.new_empty(ctx.workspace + gradient.numel() * (not gradient.is_contiguous()))
        return None, None, *gradients


def fused(name: str) -> Callable[..., Any]:
    """A layer whose tensors all have values is computed by its cells, as outside a dry run."""
    op, kind = compat.operator("aten", name), name.partition(".")[0].partition("_")[0]
    by_cells = recurrent.as_cudnn(op)

    def layer(*arguments: Any) -> Any:
        call = dict(zip(compat.argument_names(op), arguments, strict=True))
        is_batch_first = call.get("batch_first", False)
        x = arguments[0].transpose(0, 1) if is_batch_first else arguments[0]
        tensors = x, *(call["hx"] if kind == "lstm" else [call["hx"]]), *call["params"]
        if not any(map(torch.ops.sim.values, tensors)):
            return by_cells(*arguments)
        output, *finals = _Fused.apply(kind, call, *tensors)
        return output.transpose(0, 1) if is_batch_first else output, *finals

    return layer
