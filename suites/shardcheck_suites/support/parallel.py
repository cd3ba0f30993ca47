"""Tensor and expert parallelism, for tests that combine them with FSDP2."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardcheck import World
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Attention, Model


def split_layers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Split every MLP and attention by columns and then by rows."""
    for module in list(model.modules()):
        if isinstance(module, MLP):
            parallelize_module(module, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        elif isinstance(module, Attention):
            plan: dict[str, Any] = {name: ColwiseParallel() for name in ("query", "key", "value")}
            parallelize_module(module, mesh, plan | {"out": RowwiseParallel()})


def dimension_left_whole(parameter: nn.Parameter) -> Shard:
    split = [p.dim for p in getattr(parameter, "placements", ()) if isinstance(p, Shard)]
    return Shard(1 if split == [0] and parameter.ndim == 2 else 0)


class Mixture(nn.Module):
    """A dense MLP, and four experts that are stored in one parameter."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = MLP(width, 2 * width)
        self.experts = nn.Parameter(torch.randn(4, width, width) / width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        experts: Any = self.experts
        if isinstance(experts, DTensor):
            experts = experts.full_tensor(grad_placements=[Partial()])
        return x + self.dense(x) + (x @ experts).tanh().mean(0)

    def split_experts(self, mesh: DeviceMesh) -> None:
        self.experts = nn.Parameter(distribute_tensor(self.experts.detach(), mesh, [Shard(0)]))


class Mixtures(Model):
    def __init__(self, depth: int = 2, detaches: bool = False) -> None:
        super().__init__()
        self.width, self.detaches = 4, detaches
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Mixture(4) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x.detach() if self.detaches else x)
        return x


def shard_experts_apart(
    world: World, model: Any, _: Any = None, tp: int = 1, replicas: int = 1, reshard: Any = True
) -> None:
    """Two-way expert parallelism: experts and dense parameters go to different meshes."""
    outer = {"replicate": replicas} if replicas > 1 else {}
    dense, sparse = world.mesh(**outer, dp=-1, tp=tp), world.mesh(**outer, edp=-1, ep=2)
    apart = internals.on_mesh(Shard(0), sparse[(*outer, "edp")])
    for block in model.blocks:
        block.split_experts(sparse["ep"])
        if tp > 1:
            split_layers(block, dense["tp"])
        fully_shard(
            block,
            mesh=dense[(*outer, "dp")],
            shard_placement_fn=lambda parameter: apart if parameter.ndim == 3 else None,
        )
    fully_shard(model, mesh=dense[(*outer, "dp")], reshard_after_forward=reshard)
