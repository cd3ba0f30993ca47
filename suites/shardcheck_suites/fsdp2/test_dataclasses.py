"""Dataclasses as arguments and outputs: FSDP2 must find their tensors, and not rebuild them."""

import dataclasses
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from shardcheck_suites.support.internals import TorchDispatchMode
from shardcheck_suites.support.models import MLP, Model
from shardcheck_suites.support.releases import known_bug, since
from shardcheck_suites.support.training import (
    BF16,
    by_block,
    train,
)


@dataclasses.dataclass
class Box:
    value: object
    label: str = "box"


class Named(NamedTuple):
    value: torch.Tensor


PACKINGS = {
    "dataclass": (Box, lambda box: box.value),
    "nested": (lambda x: Box(Box(x)), lambda box: box.value.value),
    "namedtuple": (Named, lambda box: box.value),
}

hooked = since("2.12", "backward hooks on dataclass outputs")


class Relay(Model):
    def __init__(self, pack, unpack):
        class Layer(MLP):
            def forward(self, box):
                return pack(super().forward(unpack(box)))

        super().__init__()
        self.pack, self.unpack = pack, unpack
        self.blocks = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        return self.unpack(self.blocks[1](self.blocks[0](self.pack(x))))


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_structured_input_output"
)
@pytest.mark.parametrize(
    "packing",
    [pytest.param("dataclass", marks=hooked), pytest.param("nested", marks=hooked), "namedtuple"],
)
@pytest.mark.parametrize(
    "policy",
    [
        MixedPrecisionPolicy(),
        pytest.param(MixedPrecisionPolicy(torch.bfloat16), marks=pytest.mark.world(needs="bf16")),
        pytest.param(BF16, marks=pytest.mark.world(needs="bf16")),
    ],
    ids=["float32", "bfloat16", "bfloat16_wide"],
)
def test_activations_travel_in_dataclasses(world, packing, policy):
    trace = train(world, partial(Relay, *PACKINGS[packing]), by_block(mp_policy=policy)).traces[-1]

    assert trace.of("reduce_scatter").units == ["blocks.1", "blocks.0"]


def counting_class(kind, built):
    """A dataclass whose construction runs a tensor op, and is counted."""

    def derive(self):
        built.append(self)
        object.__setattr__(self, "offsets", self.value.detach().cumsum(0))

    def initialise(self, value):
        self.value = value
        derive(self)

    namespace = {"__init__": initialise} if kind == "own_init" else {"__post_init__": derive}
    options = {"frozen": kind == "frozen", "init": kind != "own_init"}
    fields = [("value", torch.Tensor)]
    if kind == "derived_field":
        fields.append(("offsets", torch.Tensor, dataclasses.field(init=False)))
    cls = dataclasses.make_dataclass("Context", fields, namespace=namespace, **options)
    return (lambda value: Box(cls(value))) if kind == "nested" else cls


def inside(context):
    return context.value.value if isinstance(context, Box) else context.value


class Cumsums(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.cumsum.default
        return func(*args, **(kwargs or {}))


KINDS = pytest.mark.parametrize("kind", ["plain", "nested", "frozen", "own_init", "derived_field"])
# `dataclasses.replace` refuses a derived field with a ValueError, or from Python 3.13 a TypeError.
REBUILT = (AssertionError, ValueError, TypeError)
rebuilt_by_cast = [
    pytest.mark.world(needs="bf16"),
    known_bug("dataclass-cast", REBUILT),
]


@KINDS
@pytest.mark.parametrize(
    "path",
    [
        "untouched",
        pytest.param("moved", marks=pytest.mark.world(needs="device_memory")),
        pytest.param("cast", marks=rebuilt_by_cast),
        pytest.param("hooked", marks=known_bug("dataclass-hook", REBUILT)),
    ],
)
def test_an_argument_is_not_constructed_again(world, kind, path):
    class Layer(nn.Linear):
        def forward(self, context):
            return super().forward(inside(context).to(world.device))

    built, policy = [], BF16 if path == "cast" else MixedPrecisionPolicy()
    model = fully_shard(Layer(5, 3), mesh=world.mesh(), mp_policy=policy)
    value = torch.randn(2, 5, device=None if path == "moved" else world.device)
    context = counting_class(kind, built)(value.requires_grad_(path == "hooked"))

    with Cumsums() as cumsums:
        model(context).sum().backward()

    assert (len(built), cumsums.count) == (1, 0)


@KINDS
@pytest.mark.parametrize("path", ["untouched", pytest.param("cast", marks=rebuilt_by_cast)])
def test_an_output_is_not_constructed_again(world, kind, path):
    class Layer(nn.Linear):
        def forward(self, x):
            return make(super().forward(x))

    built = []
    make = counting_class(kind, built)
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16 if path == "cast" else None)
    model = fully_shard(Layer(5, 3), mesh=world.mesh(), mp_policy=policy)

    with Cumsums() as cumsums:
        output = model(torch.randn(2, 5, device=world.device))

    assert inside(output).dtype == (policy.output_dtype or torch.float32)
    assert (len(built), cumsums.count) == (1, 1)
