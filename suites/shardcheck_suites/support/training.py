"""`check_parity` for the suites' models, and the usual ways to shard them."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from shardcheck import World, assert_matches, check_parity
from shardcheck_suites.support.models import Model

BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
Sharder = Callable[[Any, DeviceMesh], Any]


def train(
    world: World,
    model: Callable[[], Model],
    shard: Sharder,
    loss: Callable[[Any, Any], torch.Tensor] = lambda model, batch: model.loss(batch),
    *,
    tp: int = 1,
    numbered: bool = False,
    **options: Any,
) -> Any:
    """Check three steps for parity. Each run of `tp` ranks shares its batches.

    With `numbered`, the loss is given `(step, batch)`, counting from 1.
    """
    __tracebackhide__ = True
    sample, steps = model(), itertools.count(1)

    def batch(rank: int) -> Any:
        step = next(steps)
        torch.default_generator.manual_seed(1000 * step + rank // tp)
        return (step, sample.example()) if numbered else sample.example()

    options = {"optimizer": ShardSGD, "round_trip": False, **options}
    return check_parity(world, model, batch, loss, shard, **options)


class ShardSGD(torch.optim.Optimizer):
    """Updates each shard in place. Going through DTensor would take half of the suites' time."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in self.param_groups[0]["params"]:
            if (gradient := parameter.grad) is not None:
                if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
                    gradient = gradient.redistribute(placements=parameter.placements)
                local(parameter).sub_(local(gradient), alpha=0.1)


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_blocks(model: Any, mesh: DeviceMesh, **options: Any) -> Any:
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def by_block(mesh: DeviceMesh | None = None, **options: Any) -> Sharder:
    """Each block and the root, on the given mesh or else on all ranks."""
    return lambda model, whole: shard_blocks(model, mesh or whole, **options)


def as_one(**options: Any) -> Sharder:
    return lambda model, mesh: fully_shard(model, mesh=mesh, **options)


def by_child(**options: Any) -> Sharder:
    def shard(model: nn.Module, mesh: DeviceMesh) -> None:
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh, **options)

    return shard


def hybrid(world: World) -> DeviceMesh:
    return world.mesh(replicate=2, shard=-1)


def mesh_of(world: World, layout: str) -> DeviceMesh:
    """`fsdp` shards over all ranks, `hsdp` over half, and `replicated` over one."""
    if layout == "fsdp":
        return world.mesh()
    return hybrid(world) if layout == "hsdp" else world.mesh(replicate=-1, shard=1)


def units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def largest_dimension(parameter: nn.Parameter) -> Shard:
    return Shard(max(range(parameter.ndim), key=parameter.shape.__getitem__))


def recompute(model: Any, how: str) -> None:
    """Checkpoint each block's activations, in one of torch's three ways or in none."""
    model.recomputes = how == "utils"
    for index, block in enumerate(model.blocks):
        if how == "composable":
            composable_checkpoint(block)
        elif how == "wrapper":
            model.blocks[index] = checkpoint_wrapper(block)


def is_sharded(module: nn.Module) -> bool:
    """Whether the parameters registered now are shards. They must all be alike."""
    [kind] = {isinstance(parameter, DTensor) for parameter in module.parameters()}
    return kind


def batches(world: World, model: Model) -> list[Any]:
    """One for each rank, and the same list on all of them."""
    return [model.example() for _ in range(world.size)]


def with_reference(world: World, model: Model) -> tuple[Any, Any, Any]:
    """The model, this rank's batch, and a float64 copy that has the ranks' mean gradient."""
    reference, data = copy.deepcopy(model).double(), batches(world, model)
    host_backward(reference, data)
    return model, data[world.rank].to(world.device), reference


def host_backward(reference: Model, data: list[Any]) -> None:
    for batch in data:
        (
            reference.loss(batch.double() if batch.is_floating_point() else batch) / len(data)
        ).backward()


def step(world: World, model: Any) -> torch.Tensor:
    """One forward and backward, for tests that watch something other than the numbers."""
    loss = model.loss(model.example().to(world.device))
    loss.backward()
    return loss


def assert_parameters_match(model: nn.Module, reference: nn.Module, exact: bool = False) -> None:
    __tracebackhide__ = True
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_matches(ours, theirs, name, exact=exact)
