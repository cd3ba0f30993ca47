"""A Llama of 8 B parameters under FSDP2, for `shardcheck dry-run`. Sizes can be given."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for name, default in {"layers": 32, "width": 4096, "hidden": 14336, "length": 8192}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
options = parser.parse_args()
WIDTH, HEAD, WORDS = options.width, 128, 128_256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, n, bias=False) for n in (WIDTH, 1024, 1024))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * options.hidden, bias=False)
        self.down = nn.Linear(options.hidden, WIDTH, bias=False)

    def forward(self, x):
        normed = self.norms[0](x)
        heads = (each(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for each in self.qkv)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(options.layers))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = Llama()
for unit in (*model.blocks, model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    tokens = torch.randint(WORDS, (1, options.length), device="cuda")
    loss = functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
