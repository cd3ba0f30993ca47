"""Which part of a tensor a rank should hold, worked out without the code under test."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

LocalShard = dict[str, Any]
"""A rank's part of a tensor, as it travels between ranks: its `bounds` and its `values`."""


def bounds(tensor: torch.Tensor) -> list[list[int]]:
    """The start and end, in each dimension, of this rank's part."""
    spans = [[0, size] for size in tensor.shape]
    if not isinstance(tensor, DTensor):
        return spans
    mesh = tensor.device_mesh
    splits = list(zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True))
    # FSDP2 splits what tensor parallelism left, although its mesh dimension comes first.
    for placement, index, parts in sorted(
        splits, key=lambda split: hasattr(split[0], "split_factor")
    ):
        if placement.is_partial():
            raise ValueError("a DTensor with a Partial placement has no slice to compare")
        if (dim := getattr(placement, "dim", None)) is not None:
            start, end = spans[dim]
            length = -(-(end - start) // parts)
            spans[dim] = [min(start + index * length, end), min(start + (index + 1) * length, end)]
    return spans


def region(spans: list[list[int]]) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in spans)


def local(tensor: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_shard(tensor: torch.Tensor) -> LocalShard:
    """A plain host copy of this rank's part."""
    part = local(tensor)
    values = torch.empty(part.shape, dtype=part.dtype, device="cpu")
    values.copy_(part.cpu())
    return {"bounds": bounds(tensor), "values": values}


def assemble(pieces: list[LocalShard], shape: torch.Size) -> torch.Tensor:
    whole = torch.zeros(shape, dtype=pieces[0]["values"].dtype, device="cpu")
    for part in reversed(pieces):
        if part["values"].numel():
            whole[region(part["bounds"])] = part["values"]
    return whole
