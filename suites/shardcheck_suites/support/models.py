"""Small models whose sizes do not divide evenly, with smooth activations."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HOST = torch.device("cpu")


class Model(nn.Module):
    """A model that knows its own batch and loss."""

    width = 5

    def example(self) -> Any:
        return torch.randn(4, self.width)

    def loss(self, batch: Any) -> torch.Tensor:
        return (self(batch) - 1).square().mean()


class MLP(Model):
    def __init__(
        self, width: int = 5, hidden: int = 7, out: int = 0, bias: bool = True, buffer: bool = False
    ) -> None:
        super().__init__()
        self.width = width
        self.up = nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, out or width, bias)
        self.shift: torch.Tensor | None
        self.register_buffer("shift", torch.randn(out or width) if buffer else None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(self.up(x).tanh())
        return x if self.shift is None else x + self.shift.to(x.dtype)

    def reset_parameters(self) -> None:
        if self.shift is not None:
            self.shift.normal_()


class Stack(Model):
    """Residual MLPs, after a layer that the root owns."""

    def __init__(self, width: int = 5, hidden: int = 7, depth: int = 3, **options: Any) -> None:
        super().__init__()
        self.width = width
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(MLP(width, hidden, **options) for _ in range(depth))
        self.recomputes = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x))
        return x


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.head_width = width // 2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.feed = MLP(width, 2 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.feed(x)


class Transformer(Model):
    def __init__(self, depth: int = 2, width: int = 8, words: int = 11, tied: bool = False) -> None:
        super().__init__()
        self.words = words
        self.embed, self.position = nn.Embedding(words, width), nn.Embedding(6, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.recomputes = False
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor, with_head: bool = True) -> torch.Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(self.norm(x)) if with_head else self.norm(x)

    def example(self) -> torch.Tensor:
        return torch.randint(self.words, (4, 6))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self(batch).flatten(0, 1), batch.roll(1, 1).flatten())
