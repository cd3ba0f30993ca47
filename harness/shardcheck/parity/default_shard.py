"""The default wrapping: each repeated block that is safe as a unit, and the root."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from shardcheck.oracle.randomness import seed_host
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.fsdp2.dataflow import Dataflow
from shardcheck.parallelisms.fsdp2.host import add_fsdp_methods
from shardcheck.parity.batches import copy_batch
from shardcheck.parity.copies import ModelCopies
from shardcheck.parity.passes import run_on_host
from shardcheck.parity.program import Loss, Program, Shard
from shardcheck.protocol.wording import some
from shardcheck.world import World, as_one_process

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def default_dimensions(topology: Topology) -> tuple[str, ...]:
    """Along the data-parallel dimensions: FSDP2 for one, and HSDP for two."""
    dimensions = topology.data_parallel
    if len(dimensions) not in (1, 2):
        raise ValueError(
            "pass `shard`: by default FSDP2 shards along one or two data-parallel dimensions, "
            f"and there are {len(dimensions)}"
        )
    return dimensions


def default_shard(
    world: World, topology: Topology, copies: ModelCopies, batch: Any, program: Program
) -> tuple[Shard, list[str]]:
    """Returns the default way to shard a model, and what that leaves unchecked."""
    dimensions = default_dimensions(topology)
    blocks, left = choose_blocks(world, copies, batch, program.loss, bool(program.join))
    shard = shard_blocks(blocks)
    if len(dimensions) == len(topology.sizes):
        return shard, left
    return lambda model, mesh: shard(model, mesh[dimensions]), left


def choose_blocks(
    world: World, copies: ModelCopies, batch: Any, loss: Loss, alone: bool = False
) -> tuple[list[str], list[str]]:
    """Watch one unsharded pass, and leave to the root what FSDP2 could not follow as a unit.

    Returns the units, and in words the blocks that are left.
    """
    model = copies.make_on_host()
    add_fsdp_methods(model)
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)
    blocks, left = {}, {}
    for name, block in _blocks(model, ""):
        if names := [alias for parameter in block.parameters() for alias in aliases[id(parameter)]]:
            if all(alias.startswith(f"{name}.") for alias in names):
                blocks[name] = names
            else:
                left[name] = "a weight is tied to one outside"
    dataflow = Dataflow(model, {(name,): names for name, names in blocks.items()})
    seed_host(world.rank)
    with as_one_process(world) if alone else nullcontext(), dataflow.watching():
        calls = run_on_host(model, loss, copy_batch(batch, "cpu"), blocks)[0].calls
    left |= {name: "never called" for name in blocks if name not in calls}
    left |= {name: fact for (name,), (fact, _) in dataflow.hazards.items()}
    ranks = world.exchange({"left": left, "calls": calls})
    left = {name: why for rank in ranks for name, why in rank["left"].items()}
    if any(rank["calls"] != calls for rank in ranks):
        left |= dict.fromkeys(blocks, "the ranks run different blocks")
    texts = [
        f"{some([n for n in left if left[n] == why])} as units, since FSDP2 would go wrong there "
        f"({why}); they were left to the root"
        for why in dict.fromkeys(left.values())
    ]
    return [name for name in blocks if name not in left], texts


def shard_blocks(blocks: list[str], **options: Any) -> Callable[[nn.Module, DeviceMesh], None]:
    def shard(model: nn.Module, mesh: DeviceMesh) -> None:
        for name in [*blocks, ""]:
            fully_shard(model.get_submodule(name), mesh=mesh, **options)

    return shard


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost containers."""
    for name, child in module.named_children():
        if isinstance(module, _CONTAINERS) and type(child).forward is not nn.Module.forward:
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
