"""Fused attention in plain operators, as the host lacks a device's kernels.

A reproduction holds a copy of this file, so it imports only torch.
"""

from typing import Any

import torch


def attention(query: Any, key: Any, value: Any, **given: Any) -> tuple[torch.Tensor, ...]:
    """Forward, or backward if it is given the output's gradient."""
    heads, length = key.size(1), query.size(2)
    key, value = (x.repeat_interleave(query.size(1) // heads, 1) for x in (key, value))
    scale = given.get("scale") or query.size(-1) ** -0.5
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None and given["attn_bias"].numel():
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if (gradient := given.get("grad_out", given.get("grad_out_"))) is None:
        return scores.softmax(-1).nan_to_num() @ value, scores.logsumexp(-1)
    # Ring attention passes the sums over all keys, of which these are only some.
    sums = given["logsumexp"].flatten(2)[..., :length, None]
    weights = (scores - sums).exp().nan_to_num().to(query.dtype)
    of_scores = weights * (gradient @ value.mT - (gradient * given["out"]).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ query * scale, weights.mT @ gradient
    return of_scores @ key * scale, *(
        x.unflatten(1, (heads, -1)).sum(2) for x in (of_key, of_value)
    )
