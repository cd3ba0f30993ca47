"""A small Llama-like model. Every second block has experts in the place of its feed-forward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 4


class Attention(nn.Module):
    """Causal, with rotary positions. Along `context`, each rank has a run of the sequence."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_WIDTH
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.context: DeviceMesh | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        length = query.size(2)
        start = self.context.get_local_rank() * length if self.context else 0
        places = torch.arange(start, start + length, device=query.device)
        query, key = _rotated(query, places), _rotated(key, places)
        if self.context:
            both = DTensor.from_local(torch.stack([key, value]), self.context, [Shard(3)])
            key, value = both.full_tensor(grad_placements=[Partial()])
        is_earlier = torch.arange(key.size(2), device=key.device) <= places[:, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_earlier)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _rotated(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    angles = (places[:, None] * 0.5).to(x.dtype)
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Takes tokens sorted by expert. If its weight is split, they travel between ranks."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, width, width) / width**0.5)

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        weight: Any = self.weight
        if not isinstance(weight, DTensor):
            return _through(tokens, weight, counts.tolist())
        group, size = weight.device_mesh.get_group(), weight.device_mesh.size()
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        sent, received = (each.view(size, -1).sum(1).tolist() for each in (counts, arriving))
        # An expert's gradient sums over all ranks' tokens, and should be their mean.
        weight = weight.to_local()
        weight = weight / size + weight.detach() * (1 - 1 / size)
        tokens = Exchange.apply(tokens, received, sent, group)
        return Exchange.apply(_through(tokens, weight, arriving.tolist()), sent, received, group)


def _through(tokens: torch.Tensor, weight: torch.Tensor, counts: list[int]) -> torch.Tensor:
    runs = enumerate(tokens.split(counts))
    return torch.cat([(run @ weight[number % len(weight)]).tanh() for number, run in runs])


class Exchange(torch.autograd.Function):
    """An all-to-all of rows, whose gradients go back the same way."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, received: list[int], sent: list[int], group: Any
    ) -> Any:
        ctx.way_back, output = (sent, received, group), rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return Exchange.apply(gradient, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    """Each token goes to the `top` experts that its router likes best."""

    def __init__(self, width: int, experts: int, top: int = 2) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(width, experts), Experts(width, experts)
        self.top = min(top, experts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        shares, chosen = self.router(tokens).softmax(-1).topk(self.top)
        order = chosen.flatten().argsort(stable=True)
        counts = functional.one_hot(chosen.flatten(), self.router.out_features).sum(0)
        results = self.experts(tokens[order // self.top], counts)[order.argsort()]
        return (results.unflatten(0, shares.shape) * shares[..., None]).sum(1).view_as(x)


class Block(nn.Module):
    def __init__(self, heads: int, feed: nn.Module, recomputes: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(heads * HEAD_WIDTH, 1e-5), Attention(heads)
        self.feed_norm, self.feed = nn.RMSNorm(heads * HEAD_WIDTH, 1e-5), feed
        self.recomputes = recomputes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return checkpoint(self._run, x, use_reentrant=False) if self.recomputes else self._run(x)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed(self.feed_norm(x))


def decoder(
    depth: int, heads: int, hidden: int, words: int, experts: int, recomputes: bool = False
) -> nn.Sequential:
    """A plain sequence of layers, so that a pipeline can cut it anywhere."""
    width = heads * HEAD_WIDTH
    feeds = (
        Mixture(width, experts) if experts and number % 2 else FeedForward(width, hidden)
        for number in range(depth)
    )
    return nn.Sequential(
        nn.Embedding(words, width),
        *(Block(heads, feed, recomputes) for feed in feeds),
        nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, words, False)),
    )


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    wide = logits.float() if logits.itemsize < 4 else logits
    return functional.cross_entropy(wide.flatten(0, 1), labels.flatten())
