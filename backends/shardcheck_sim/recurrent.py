"""The fused cells with which torch runs an LSTM or a GRU on an accelerator, one step at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardcheck_sim import compat
from shardcheck_sim.refusals import refuse


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    wide = gates.to(torch.promote_types(gates.dtype, torch.float32))
    return wide if bias is None else wide + bias


def _thnn_fused_lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _with_bias(of_input, input_bias) + _with_bias(of_hidden, hidden_bias)
    let_in, keep, candidate, let_out = gates.chunk(4, 1)
    let_in, keep, let_out = let_in.sigmoid(), keep.sigmoid(), let_out.sigmoid()
    cell = keep * cell + let_in * (candidate := candidate.tanh())
    saved = torch.cat([let_in, keep, candidate, let_out], 1)
    return tuple(result.to(of_input.dtype) for result in (let_out * cell.tanh(), cell, saved))


def _thnn_fused_lstm_cell_backward_impl(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    old_cell: Tensor,
    cell: Tensor,
    saved: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    let_in, keep, candidate, let_out = _with_bias(saved, None).chunk(4, 1)
    squashed, hidden = _with_bias(cell, None).tanh(), 0 if of_hidden is None else of_hidden
    total = hidden * let_out * (1 - squashed**2) + (0 if of_cell is None else of_cell)
    parts = [
        total * candidate * let_in * (1 - let_in),
        total * old_cell * keep * (1 - keep),
        total * let_in * (1 - candidate**2),
        hidden * squashed * let_out * (1 - let_out),
    ]
    of_gates = torch.cat(parts, 1).to(saved.dtype)
    return of_gates, (total * keep).to(saved.dtype), of_gates.sum(0) if has_bias else None


def _thnn_fused_gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    inputs = _with_bias(of_input, input_bias).chunk(3, 1)
    hiddens = _with_bias(of_hidden, hidden_bias).chunk(3, 1)
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    saved = torch.cat([reset, update, candidate, hidden, hiddens[2]], 1)
    return (candidate + update * (hidden - candidate)).to(hidden.dtype), saved.to(hidden.dtype)


def _thnn_fused_gru_cell_backward(
    gradient: Tensor, saved: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    reset, update, candidate, hidden, recurrent = _with_bias(saved, None).chunk(5, 1)
    of_update = gradient * (hidden - candidate) * update * (1 - update)
    of_candidate = gradient * (1 - update) * (1 - candidate**2)
    of_reset = of_candidate * recurrent * reset * (1 - reset)
    gates = [
        torch.cat([of_reset, of_update, last], 1).to(saved.dtype)
        for last in (of_candidate, of_candidate * reset)
    ]
    biases = (each.sum(0) if has_bias else None for each in gates)
    return *gates, (gradient * update).to(saved.dtype), *biases


def as_cudnn(op: Any) -> Callable[..., Any]:
    """A whole layer is torch's loop over those cells, with cuDNN's one rule more."""
    place = compat.argument_names(op).index("train")

    def refuse_backward(*_: object) -> None:
        refuse("cudnn RNN backward can only be called in training mode")

    def layer(*arguments: Any) -> Any:
        results = op.decompose(*arguments)
        if not arguments[place] and torch.backends.cudnn.enabled:
            for result in (result for result in results if result.requires_grad):
                result.register_hook(refuse_backward)
        return results

    return layer


LAYERS = [
    f"{name}.{overload}"
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload in ("input", "data")
]
KERNELS = (
    _thnn_fused_lstm_cell,
    _thnn_fused_lstm_cell_backward_impl,
    _thnn_fused_gru_cell,
    _thnn_fused_gru_cell_backward,
)
