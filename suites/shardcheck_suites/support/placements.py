"""DTensors that are built, and read back, with none of DTensor's own communication."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardcheck import World, assert_matches

PLACEMENTS: dict[str, Placement] = {
    "R": Replicate(),
    "S0": Shard(0),
    "S1": Shard(1),
    "P": Partial(),
    "Pavg": Partial("avg"),
    "Pmax": Partial("max"),
    "Pmin": Partial("min"),
}
_REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def named(text: str) -> list[Placement]:
    return [PLACEMENTS[name] for name in text.split(",")]


def placed(whole: torch.Tensor, mesh: DeviceMesh, placements: list[Placement]) -> DTensor:
    """A partial value is spread so that no rank's term is the result."""
    part = whole
    for placement, index, size in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if isinstance(placement, Shard):
            length, dim = -(-part.size(placement.dim) // size), placement.dim
            part = part.tensor_split([index * length, (index + 1) * length], dim)[1]
        elif isinstance(placement, Partial):
            offsets = torch.arange(size) - (size - 1) / 2
            losers = (torch.arange(part.numel()).view(part.shape) + index) % size
            part = {
                "sum": part / size + offsets[index],
                "avg": part + offsets[index],
                "max": part - losers,
                "min": part + losers,
            }[placement.reduce_op]
    local = part.contiguous().to(mesh.device_type, copy=True)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def assert_is(world: World, tensor: DTensor, whole: torch.Tensor, what: str = "the tensor") -> None:
    """Pending reductions are made on the host. Every rank must call it."""
    __tracebackhide__ = True
    mesh, placements = tensor.device_mesh, list(tensor.placements)
    local = tensor.detach().to_local()
    for dim in reversed(range(mesh.ndim)):
        if isinstance(placement := placements[dim], Partial):
            ranks = world.exchange(local + 0)
            place = [slice(None) if d == dim else at for d, at in enumerate(mesh.get_coordinate())]
            terms = torch.stack([ranks[rank] for rank in mesh.mesh[tuple(place)].tolist()])
            local, placements[dim] = _REDUCE[placement.reduce_op](terms, 0), Replicate()
    settled = DTensor.from_local(
        local + 0, mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )
    assert_matches(settled, whole, what)
