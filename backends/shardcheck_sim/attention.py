"""Fused attention, which DTensor and context parallelism have rules for. The CPU's has none."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_ALIGNMENT = 32
"""CUDA pads each row of log-sum-exps to a multiple of this, and a tracer expects the same."""


def _scale(query: Tensor, scale: float | None) -> float:
    return query.size(-1) ** -0.5 if scale is None else scale


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Several heads of the query may share one of the keys or values."""
    return x.float().repeat_interleave(query.size(1) // x.size(1), dim=1)


def _gradient_of(x: Tensor, of_each_head: Tensor) -> Tensor:
    return _heads_inside(of_each_head.unflatten(1, (x.size(1), -1)).sum(2), x.dtype)


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * scale + (0 if bias is None else bias)
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(1)
    return scores


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """A row that is wholly masked attends to nothing."""
    return (scores - logsumexp.nan_to_num(torch.nan, neginf=0)[..., None]).exp()


def _heads_inside(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _scaled_dot_product_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_logsumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout_p and not query.is_meta:
        raise NotImplementedError("sim's fused attention has no dropout")
    scores = _scores(query, key, bias, is_causal, _scale(query, scale))
    logsumexp = scores.logsumexp(-1)
    output = _heads_inside(_weights(scores, logsumexp) @ _for_each_head(value, query), query.dtype)
    length = query.size(2)
    logsumexp = pad(logsumexp, (0, -length % _ALIGNMENT if keeps_logsumexp else -length))
    seed, offset = (query.new_zeros((), dtype=torch.int64) for _ in range(2))
    return output, logsumexp, seed, offset


def _scaled_dot_product_efficient_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """Ring attention passes one block of keys, with the output and log-sum-exp of them all."""
    scale, gradient = _scale(query, scale), gradient.float()
    weights = _weights(_scores(query, key, bias, is_causal, scale), logsumexp[..., : query.size(2)])
    of_weights = gradient @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
    return (
        _heads_inside(of_scores @ _for_each_head(key, query) * scale, query.dtype),
        _gradient_of(key, of_scores.mT @ query.float() * scale),
        _gradient_of(value, weights.mT @ gradient),
        of_scores.to(bias.dtype) if bias is not None and wanted[3] else None,
    )


KERNELS = (
    _scaled_dot_product_efficient_attention,
    _scaled_dot_product_efficient_attention_backward,
)
