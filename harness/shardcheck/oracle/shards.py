"""Which part of a tensor a rank should hold, worked out without the code under test."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

Runs = list[list[int]]
"""The indices held along one dimension, as the start and end of each unbroken run."""
Bounds = list[Runs] | range | torch.Tensor
"""The runs in each dimension or, for a part of any other form, each element's flat index."""
LocalShard = dict[str, Any]
"""A rank's part of a tensor, as it travels between ranks: its `bounds` and its `values`."""


def bounds(tensor: torch.Tensor) -> list[Runs] | None:
    """This rank's runs in each dimension. None on a rank outside the tensor's mesh."""
    held = [[[0, size]] for size in tensor.shape]
    if not isinstance(tensor, DTensor):
        return held
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor with a Partial placement has no slice to compare")
    for dim in range(tensor.ndim):
        splits = [
            (getattr(placement, "split_factor", 1), index, parts)
            for placement, index, parts in zip(
                tensor.placements, coordinate, mesh.shape, strict=True
            )
            if getattr(placement, "dim", None) in (dim, dim - tensor.ndim)
        ]
        for stride, index, parts in _in_order_of_splitting(splits):
            blocks = (_chunk(held[dim], block, stride) for block in range(stride))
            held[dim] = [run for block in blocks for run in _chunk(block, index, parts)]
    return held


def _in_order_of_splitting(splits: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """FSDP2 splits what tensor parallelism left, and marks that by a stride on its own split."""
    if not splits:
        return []
    (stride, index, parts), *later = splits
    if later and stride == math.prod(parts for *_, parts in later):
        return [*_in_order_of_splitting(later), (1, index, parts)]
    return [splits[0], *_in_order_of_splitting(later)]


def _chunk(runs: Runs, index: int, parts: int) -> Runs:
    """Returns the runs of indices in one chunk, as `torch.chunk` cuts them.

    The last may be empty.
    """
    length = -(-sum(end - start for start, end in runs) // parts)
    chunk, skip = [], index * length
    for start, end in runs:
        if (first := start + max(skip, 0)) < (last := min(start + skip + length, end)):
            chunk.append([first, last])
        skip -= end - start
    return chunk


def _blocks(held: list[Runs]) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yields each rectangular block's place in the whole tensor, and in the local one."""

    def places(runs: Runs) -> Iterator[tuple[slice, slice]]:
        offset = 0
        for start, end in runs:
            yield slice(start, end), slice(offset, offset := offset + end - start)

    for block in product(*map(places, held)):
        yield tuple(outer for outer, _ in block), tuple(inner for _, inner in block)


def take(whole: torch.Tensor, held: Bounds) -> torch.Tensor:
    if isinstance(held, torch.Tensor):
        return whole.take(held)
    if isinstance(held, range):
        return whole.reshape(-1)[held.start : held.stop]
    for dim, runs in enumerate(held):
        parts = [whole.narrow(dim, start, end - start) for start, end in runs or [[0, 0]]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    return whole


def whole_index(held: Bounds, local_index: list[int], shape: torch.Size) -> list[int]:
    if not isinstance(held, list):
        flat = held[local_index[0]] if isinstance(held, range) else int(held[tuple(local_index)])
        return list(map(int, numpy.unravel_index(flat, shape)))

    def along(runs: Runs, offset: int) -> int:
        (start, end), *later = runs
        return start + offset if start + offset < end else along(later, offset - (end - start))

    return list(map(along, held, local_index))


def local(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def local_shard(tensor: torch.Tensor) -> LocalShard:
    """A plain host copy of this rank's part."""
    part = local(tensor)
    values = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part.cpu())
    return {"bounds": bounds(tensor), "values": values}


def assemble(shards: list[LocalShard], shape: torch.Size) -> torch.Tensor:
    """Puts a whole tensor together from its parts. Where they overlap, the first counts."""
    if isinstance(shards[0]["bounds"], list) and shards[0]["values"].shape == shape:
        return shards[0]["values"].clone()
    whole = torch.zeros(shape, dtype=shards[0]["values"].dtype, device="cpu")
    for shard in reversed(shards):
        if isinstance(held := shard["bounds"], torch.Tensor | range):
            whole.view(-1)[_index(held)] = shard["values"].to(whole.dtype)
        else:
            for outer, inner in () if held is None else _blocks(held):
                whole[outer] = shard["values"][inner]
    return whole


def _index(flat: torch.Tensor | range) -> torch.Tensor | slice:
    return slice(flat.start, flat.stop) if isinstance(flat, range) else flat


def covered(shards: list[LocalShard], shape: torch.Size) -> torch.Tensor:
    """Which elements these parts hold."""
    marks = [s | {"values": torch.ones_like(s["values"], dtype=torch.bool)} for s in shards]
    return assemble(marks, shape) if marks else torch.zeros(shape, dtype=torch.bool, device="cpu")


def settled_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Returns a parameter's gradient as the optimizer will see it.

    DTensor leaves a sum for later, where it can.
    """
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        same_mesh = gradient.device_mesh == parameter.device_mesh
        if same_mesh and gradient.placements != parameter.placements:
            return gradient.redistribute(placements=parameter.placements)
    return gradient


@dataclass
class Piece:
    """The elements of one unsharded parameter that one of this rank's parameters holds."""

    owner: torch.Tensor
    indices: torch.Tensor | range | None = None
    """The elements' flat indices in the whole. None if shape and placements already say them."""
    positions: torch.Tensor | range | None = None
    """The elements' flat places in their owner, if that also has padding or other parameters."""

    def of(self, tensor: torch.Tensor) -> LocalShard:
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        if self.indices is None:
            return local_shard(tensor)
        if isinstance(self.positions, range):
            values = local_shard(take(local(tensor), self.positions))["values"]
        else:
            values = local_shard(tensor)["values"]
            values = values if self.positions is None else values.take(self.positions)
        shape = [-1] if isinstance(self.indices, range) else self.indices.shape
        return {"bounds": self.indices, "values": values.reshape(shape)}

    def overwrite(self, tensor: torch.Tensor, whole: torch.Tensor) -> None:
        """Give a tensor that is laid out as the owner is its elements of `whole`."""
        held = bounds(tensor) if self.indices is None else self.indices
        if held is None:
            return
        own, values = local(tensor), take(whole, held).to(tensor.dtype)
        if self.positions is None:
            own.copy_(values.reshape(own.shape))
        else:
            own.view(-1)[_index(self.positions)] = values.flatten().to(own.device)

    def gradient(self, gradient: torch.Tensor | None) -> LocalShard:
        if gradient is not None:
            return self.of(gradient)
        return {
            "bounds": bounds(self.owner) if self.indices is None else self.indices,
            "values": None,
        }
