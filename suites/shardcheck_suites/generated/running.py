"""From a case to a model, its sharding and its training."""

from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from shardcheck import World
from shardcheck_suites.generated.cases import Case, Layer
from shardcheck_suites.generated.mixtures import Mixed
from shardcheck_suites.support.layouts import check_layouts
from shardcheck_suites.support.models import Model
from shardcheck_suites.support.training import BF16, train, units

POLICIES = {
    "none": MixedPrecisionPolicy(),
    "bf16": MixedPrecisionPolicy(torch.bfloat16),
    "bf16_wide": BF16,
    "fp16": MixedPrecisionPolicy(torch.float16),
}
CONTAINERS: dict[str, Any] = {
    "none": (lambda x: x, lambda box: box),
    "list": (lambda x: [x], lambda box: box[0]),
    "dict": (lambda x: {"x": x, "note": 1}, lambda box: box["x"]),
    "nest": (lambda x: (None, {"x": [x]}), lambda box: box[1]["x"][0]),
}


class Product(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, columns) / max(columns, 1) ** 0.5 / 2)
        self.bias = nn.Parameter(torch.randn(rows) / 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight.T + self.bias


class Block(nn.Module):
    def __init__(self, layer: Layer, width: int) -> None:
        super().__init__()
        self.layer = layer
        self.up = Product(layer.hidden, width)
        self.rest = nn.ModuleDict({"down": Product(width, layer.hidden)})
        self.scale = nn.Parameter(torch.rand(width) + 0.5)
        self.again = self.scale if layer.tied else None
        self.spare = nn.Parameter(torch.randn(3)) if layer.spare else None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(layer.frozen != "all" and not name.endswith(layer.frozen))

    def forward(self, box: Any) -> Any:
        pack, unpack = CONTAINERS[self.layer.container]
        x = self.rest["down"](self.up(unpack(box)).tanh()) * self.scale
        return pack(x if self.again is None else x * self.again)


class Network(Model):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.width = case.width
        self.blocks = nn.ModuleList(Block(layer, case.width) for layer in case.layers)
        self.head = Product(3, case.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blocks: Any = self.blocks
        for block in blocks:
            pack, unpack = CONTAINERS[block.layer.container]
            run = (
                partial(checkpoint, block, use_reentrant=False) if block.layer.recomputed else block
            )
            for _ in range(block.layer.calls):
                x = x + unpack(run(pack(x)))
        return self.head(x.tanh())


def run_case(world: World, case: Case | Mixed) -> None:
    __tracebackhide__ = True
    if isinstance(case, Mixed):
        check_layouts(world, **vars(case))
        return
    train(
        world,
        partial(Network, case),
        partial(_shard, world, case),
        partial(_loss, case),
        numbered=True,
        divide_by=case.factor or None,
        before_step=_clip if case.clips else None,
        round_trip=case.reloads,
    )


def _shard(world: World, case: Case, model: Any, mesh: DeviceMesh) -> None:
    def by_columns(parameter: nn.Parameter) -> Shard | None:
        fits = parameter.ndim == 2 and parameter.numel() and parameter.shape[1] % mesh.size(-1) == 0
        return Shard(1) if fits else None

    mesh = world.mesh(replicate=-1, shard=case.shards) if case.shards else mesh
    unit = partial(
        fully_shard,
        mesh=mesh,
        shard_placement_fn=by_columns if case.columns else None,
        mp_policy=POLICIES[case.policy],
        offload_policy=OffloadPolicy()
        if case.offload == "none"
        else CPUOffloadPolicy(case.offload == "pinned"),
        **({} if case.reshard is None else {"reshard_after_forward": case.reshard}),
    )
    for wrap, group in groupby(model.blocks, lambda block: block.layer.wrap):
        neighbours = list(group)
        for block in [neighbours] if wrap == "list" else neighbours if wrap != "root" else []:
            if wrap == "nested":
                unit(block.up)
            unit(block)
    unit(model)
    for index, each in enumerate(found := units(model)):
        if case.factor:
            each.set_gradient_divide_factor(case.factor)
        if case.forces_sum:
            each.set_force_sum_reduction_for_comms(True)
        if case.prefetches:  # Only what is sure to run: anything else is never resharded.
            runs = [
                other
                for other in found[index + 1 :]
                if getattr(other, "layer", None) and other.layer.calls
            ]
            each.set_modules_to_forward_prefetch(runs[:1])
    if case.first != "none":
        _first_forward(world, case, model)


def _first_forward(world: World, case: Case, model: Any) -> None:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable if case.first == "frozen" else ():
        parameter.requires_grad_(False)
    with (
        torch.inference_mode()
        if case.first == "inference"
        else torch.set_grad_enabled(case.first == "frozen")
    ):
        model(model.example().to(world.device))
    _reshard(model)
    for parameter in trainable:
        parameter.requires_grad_()


def _reshard(model: Any) -> None:
    for each in units(model):
        each.reshard()


def _loss(case: Case, model: Any, numbered: tuple[int, torch.Tensor]) -> torch.Tensor:
    step, batch = numbered
    if case.thaws and step == 2:
        model.requires_grad_()
    parts = [batch] if case.accumulates == "none" else batch.chunk(2)
    for part in parts:
        if case.accumulates == "held_sync":
            model.set_requires_gradient_sync(part is parts[-1])
        elif case.accumulates == "held_all_reduce":
            model.set_requires_all_reduce(part is parts[-1])
        (loss := model.loss(part)).backward()
    if case.evaluates != "none":
        with torch.no_grad():
            model(batch)
        if case.evaluates == "reshard":
            _reshard(model)
    return loss


def _clip(model: Any) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
