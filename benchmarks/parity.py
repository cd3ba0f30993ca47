"""What `check_parity` costs: on a warm pool, and as the model grows.

pytest benchmarks/parity.py -s     # the largest model needs about 20 GB

Each is timed beside the same steps with no check, in the same processes.
"""

import resource
import statistics
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardcheck import check_parity

STEPS = 3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.dropout = (
            nn.LayerNorm(width),
            nn.LayerNorm(width),
            nn.Dropout(0.1),
        )
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.first(x)
        heads = [
            p(normed).unflatten(2, (-1, 8)).transpose(1, 2)
            for p in (self.query, self.key, self.value)
        ]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(self.up(self.second(x)).sigmoid())


def transformer(width, depth):
    blocks = (Block(width) for _ in range(depth))
    return nn.Sequential(nn.Embedding(64, width), *blocks, nn.Linear(width, 64))


def batch(index):
    return torch.randint(64, (2, 8))


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens.flip(1))


def fsdp2(model, mesh):
    for module in (*model[1:-1], model):
        fully_shard(module, mesh=mesh["dp"])


def fsdp2_and_tensor(model, mesh):
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model[1:-1]:
        parallelize_module(
            block, mesh["tp"], plan | {"out": RowwiseParallel(), "down": RowwiseParallel()}
        )
    fsdp2(model, mesh)


LAYOUTS = {
    "ddp": (lambda model, mesh: DistributedDataParallel(model), {"dp": -1}),
    "fsdp2": (fsdp2, {"dp": -1}),
    "fsdp2_and_tensor": (fsdp2_and_tensor, {"dp": -1, "tp": 2}),
}


def unchecked(world, build, shard, mesh):
    model = build()
    parallel = shard(model, world.mesh(**mesh)) or model
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        loss(parallel, batch(0)).backward()
        optimizer.step()
        optimizer.zero_grad()


def checked(world, build, shard, mesh):
    check_parity(world, build, batch, loss, shard, mesh=mesh, data_parallel="dp", steps=STEPS)


def seconds(way, world, *arguments):
    world.exchange(None)
    began = time.perf_counter()
    way(world, *arguments)
    return max(world.exchange(time.perf_counter() - began))


def peak(world):
    return max(world.exchange(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))


def say(world, text):
    if world.rank == 0:
        print(f"\n{text}")


@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_transformer(world, layout):
    arguments = world, partial(transformer, 32, 2), *LAYOUTS[layout]
    ours, plain = ([seconds(way, *arguments) for _ in range(5)] for way in (checked, unchecked))
    middle, floor = statistics.median(ours), statistics.median(plain)
    say(
        world,
        f"{layout}: {ours[0]:.2f} s at first, then {middle:.2f} s, "
        f"{middle / floor:.1f} times no check",
    )


@pytest.mark.world(size=2, fresh=True, timeout=1800)
@pytest.mark.parametrize("depth", [4, 8, 16, 32])
def test_a_growing_model(world, depth):
    arguments = world, partial(transformer, 512, depth), *LAYOUTS["fsdp2"]
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in transformer(512, depth).parameters())
    before = peak(world)
    floor, least = seconds(unchecked, *arguments), peak(world) - before
    ours, most = seconds(checked, *arguments), peak(world) - before
    say(
        world,
        f"{size / 1e6:.0f} million parameters: {ours:.1f} s, "
        f"or {ours / size * 1e6:.2f} for each million, "
        f"{ours / floor:.1f} times no check; {most / size:.0f} bytes for each on a rank, "
        f"{most / least:.1f} times no check",
    )
