"""CUDA's fused kernels of attention, which keep no scores. csrc/attention.cpp chooses one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_ALIGNMENT = 32
"""CUDA pads each row of log-sum-exps to a multiple of this, and a tracer expects the same."""


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Several heads of the query may share one of the keys or values."""
    return x.float().repeat_interleave(query.size(1) // x.size(1), dim=1)


def _summed_over_group(x: Tensor, of_each_head: Tensor) -> Tensor:
    return of_each_head.unflatten(1, (x.size(1), -1)).sum(2)


def _weights(scores: Tensor, logsumexp: Tensor) -> Tensor:
    """A row that is wholly masked attends to nothing."""
    return (scores - logsumexp.nan_to_num(torch.nan, neginf=0)[..., None]).exp()


def _heads_inside(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _like(x: Tensor, model: Tensor) -> Tensor:
    """cuDNN and FlashAttention lay a result's dimensions out as an input's are."""
    order = sorted(range(3), key=lambda dim: model.stride()[dim] or math.inf, reverse=True)
    return torch.empty_permuted(x.shape, [*order, 3], dtype=model.dtype, device=x.device).copy_(x)


def _dropout(weights: Tensor, rate: float, seed: Tensor) -> Tensor | float:
    """The factors that dropout gives the weights. Backward draws them again, from the same seed."""
    if not rate or weights.is_meta:
        return 1.0
    generator = torch.Generator().manual_seed(int(seed))
    return torch.empty_like(weights).bernoulli_(1 - rate, generator=generator) / (1 - rate or 1)


class _Attention(NamedTuple):
    """One call, of either kernel."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    rate: float
    is_causal: bool
    given_scale: float | None

    @property
    def scale(self) -> float:
        return self.query.size(-1) ** -0.5 if self.given_scale is None else self.given_scale

    def scores(self) -> Tensor:
        scores = self.query.float() @ _for_each_head(self.key, self.query).mT * self.scale
        if self.bias is not None:
            scores = scores + self.bias
        return scores + torch.full_like(scores, -torch.inf).triu(1) if self.is_causal else scores

    def forward(self) -> tuple[Tensor, ...]:
        """The output, the log-sum-exp of each row, and the seed and offset of the dropout."""
        scores = self.scores()
        seed, offset = (self.query.new_zeros((), dtype=torch.int64) for _ in range(2))
        if self.rate:
            seed.random_(2**31)
        weights = _weights(scores, logsumexp := scores.logsumexp(-1))
        kept = weights * _dropout(weights, self.rate, seed)
        return kept @ _for_each_head(self.value, self.query), logsumexp, seed, offset

    def backward(
        self, gradient: Tensor, output: Tensor, logsumexp: Tensor, seed: Tensor
    ) -> tuple[Tensor, ...]:
        """Ring attention passes one block of keys, with the output and log-sum-exp of them all."""
        query, key, value = self[:3]
        gradient, weights = gradient.float(), _weights(self.scores(), logsumexp)
        factors = _dropout(weights, self.rate, seed)
        of_weights = gradient @ _for_each_head(value, query).mT * factors
        of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
        return (
            of_scores @ _for_each_head(key, query) * self.scale,
            _summed_over_group(key, of_scores.mT @ query.float() * self.scale),
            _summed_over_group(value, (weights * factors).mT @ gradient),
            of_scores,
        )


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
    call = _Attention(query, key, value, bias, dropout_p, is_causal, scale)
    (output, logsumexp, *random), length = call.forward(), query.size(2)
    logsumexp = pad(logsumexp, (0, -length % _ALIGNMENT if keeps_logsumexp else -length))
    return _heads_inside(output, query.dtype), logsumexp, *random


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
    call = _Attention(query, key, value, bias, dropout_p, is_causal, scale)
    *of_inputs, of_scores = call.backward(gradient, output, logsumexp[..., : query.size(2)], seed)
    of_bias = of_scores.to(bias.dtype) if bias is not None and wanted[3] else None
    return *(_heads_inside(each, query.dtype) for each in of_inputs), of_bias


def _scaled_dot_product_cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_logsumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    call = _Attention(query, key, value, bias, dropout_p, is_causal, scale)
    output, logsumexp, *random = call.forward()
    lengths = query.size(2), key.size(2)
    return _like(output, query), logsumexp[..., None], None, None, *lengths, *random, None


def _scaled_dot_product_cudnn_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    *_, dropout_p, is_causal = rest
    call = _Attention(query, key, value, bias, dropout_p, is_causal, scale)
    gradients = call.backward(gradient, output, logsumexp.reshape(query.shape[:3]), seed)
    return tuple(map(_like, gradients, (query, key, value)))


KERNELS = (
    _scaled_dot_product_efficient_attention,
    _scaled_dot_product_efficient_attention_backward,
    _scaled_dot_product_cudnn_attention,
    _scaled_dot_product_cudnn_attention_backward,
)
