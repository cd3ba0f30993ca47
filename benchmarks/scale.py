"""How often bfloat16 gradients of the wrong scale are caught, and correct ones are failed.

pytest benchmarks/scale.py -q --world-backends cpu    # every test should pass
"""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardcheck import ParityError, check_parity
from shardcheck_suites.support.models import Stack, Transformer

SEEDS = range(200)


def convolutions(width):
    stages = [nn.Conv2d(3, width, 3), nn.GroupNorm(2, width), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(4 * width, 3))


def encoder(width, depth):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def distance_from_a_ramp(model, batch):
    output = model(batch)
    return (output - torch.arange(output.shape[-1], device=output.device)).square().mean()


def check(world, seed, factor):
    chance = random.Random(seed)
    width, depth = chance.choice([4, 8, 16, 32]), chance.randint(1, 3)
    model, shape = [
        (partial(Transformer, depth, width, tied=chance.random() < 0.5), None),
        (partial(Stack, width, width + 3, depth), (4, width)),
        (partial(convolutions, width), (4, 3, 6, 6)),
        (partial(encoder, width, depth), (2, 5, width)),
    ][seed % 4]
    policy = MixedPrecisionPolicy(torch.bfloat16, chance.choice([None, torch.float32]))

    def shard(model, mesh):
        for module in (*getattr(model, "blocks", ()), model):
            unit: FSDPModule = fully_shard(module, mesh=mesh, mp_policy=policy)
            unit.set_all_reduce_hook(lambda gradients: gradients.mul_(factor))

    batch = partial(torch.randn, shape) if shape else partial(torch.randint, 11, (4, 6))
    loss = distance_from_a_ramp if shape else Transformer.loss
    check_parity(world, model, lambda rank: batch(), loss, shard, seed=seed, round_trip=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_correct_model_passes(world, seed):
    check(world, seed, 1.0)


@pytest.mark.parametrize("seed", SEEDS)
def test_two_percent_is_caught(world, seed):
    with pytest.raises(ParityError, match="gradient"):
        check(world, seed, 1.02 if seed % 8 < 4 else 0.98)
