"""What each collective should give, and a way to try one on drawn values.

A reproduction holds a copy of this file, so it imports only torch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

Tensors = list[torch.Tensor]
REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "amax", "MIN": "amin", "PRODUCT": "prod"}


@dataclass(frozen=True)
class CollectiveCase:
    """Sizes are in multiples of `unit` elements, for each rank and each of its tensors."""

    name: str
    dtype: torch.dtype
    inputs: list[list[int]]
    outputs: list[list[int]]
    sends: list[list[int]]
    """For an all-to-all, the amount that each rank sends to each other."""
    unit: int = 1
    reduction: str = "SUM"
    root: int = 0
    offset: int = 0

    def attempts(self) -> Iterator["CollectiveCase"]:
        """The smallest first. Then many times over, for a fault that seldom shows."""
        powers = (2**n for n in range(self.unit.bit_length()))
        yield from (replace(self, unit=unit) for unit in sorted({*powers, self.unit}))
        yield from [self] * (1000 if self.unit <= 2**14 else 10)

    def attempt(self, group: Any, device: torch.device) -> str:
        """The error on this rank, if there is one."""
        rank, generator = group.rank(), torch.Generator("cpu").manual_seed(0)

        def draw(size: int) -> torch.Tensor:
            values = torch.empty(size * self.unit, dtype=torch.float32, device="cpu")
            return values.uniform_(1, 100, generator=generator).to(self.dtype)

        def place(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([values.new_zeros(self.offset), values]).to(device)[self.offset :]

        given = [list(map(draw, sizes)) for sizes in self.inputs]
        inputs = list(map(place, given[rank]))
        outputs = [place(draw(size)) for size in self.outputs[rank]] or inputs
        self.call(group, inputs, outputs)
        return self.error(rank, given, [output.cpu() for output in outputs])

    def call(self, group: Any, inputs: Tensors, outputs: Tensors) -> None:
        rank, op = group.rank(), getattr(dist.ReduceOp, self.reduction)
        root, is_root = dist.get_global_rank(group, self.root), rank == self.root
        match self.name:
            case "allreduce_":
                dist.all_reduce(inputs[0], op, group)
            case "reduce_":
                dist.reduce(inputs[0], root, op, group)
            case "broadcast_":
                dist.broadcast(inputs[0], root, group)
            case "_allgather_base_":
                dist.all_gather_into_tensor(outputs[0], inputs[0], group)
            case "allgather_":
                dist.all_gather(outputs, inputs[0], group)
            case "_reduce_scatter_base_":
                dist.reduce_scatter_tensor(outputs[0], inputs[0], op, group)
            case "reduce_scatter_":
                dist.reduce_scatter(outputs[0], inputs, op, group)
            case "gather_":
                dist.gather(inputs[0], outputs if is_root else None, root, group)
            case "scatter_":
                dist.scatter(outputs[0], inputs if is_root else None, root, group)
            case "alltoall_":
                dist.all_to_all(outputs, inputs, group)
            case "alltoall_base_":
                sends = [size * self.unit for size in self.sends[rank]]
                receives = [sizes[rank] * self.unit for sizes in self.sends]
                dist.all_to_all_single(outputs[0], inputs[0], receives, sends, group)
            case "allreduce_coalesced_":
                options = dist.AllreduceCoalescedOptions()
                options.reduceOp = op
                group.allreduce_coalesced(inputs, options).wait()
            case "allgather_into_tensor_coalesced_":
                group.allgather_into_tensor_coalesced(outputs, inputs).wait()
            case "reduce_scatter_tensor_coalesced_":
                scattering = dist.ReduceScatterOptions()
                scattering.reduceOp = op
                group.reduce_scatter_tensor_coalesced(outputs, inputs, scattering).wait()
            case "send":
                dist.recv(outputs[0], 0) if rank else dist.send(inputs[0], 1)

    def terms(self, rank: int, given: list[Tensors]) -> torch.Tensor | None:
        """A column for each element of this rank's outputs: what is reduced to make it."""
        size, rows = len(given), [torch.cat(own) for own in given if own]
        by_tensor = list(zip(*given, strict=False))
        match self.name:
            case "reduce_" | "gather_" if rank != self.root:
                return None
            case "allreduce_" | "allreduce_coalesced_" | "reduce_":
                return torch.stack(rows)
            case "reduce_scatter_":
                return torch.stack(by_tensor[rank])
            case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
                return torch.cat([torch.stack(x).tensor_split(size, 1)[rank] for x in by_tensor], 1)
            case "broadcast_" | "send":
                pieces = given[self.root]
            case "scatter_":
                pieces = [given[self.root][rank]]
            case "alltoall_" | "alltoall_base_":
                splits = ([size * self.unit for size in sizes] for sizes in self.sends)
                pieces = [row.split(own)[rank] for row, own in zip(rows, splits, strict=True)]
            case _:
                pieces = [piece for tensors in by_tensor for piece in tensors]
        return torch.cat(pieces)[None]

    def error(self, rank: int, given: list[Tensors], outputs: Tensors) -> str:
        """Whatever the order of a sum, each of its steps rounds once."""
        if (terms := self.terms(rank, given)) is None:
            return ""
        is_float = self.dtype.is_floating_point
        terms, got = (x.double() if is_float else x.long() for x in (terms, torch.cat(outputs)))
        expected, allowed = terms[0], torch.zeros_like(terms[0])
        if len(terms) > 1:
            expected = getattr(terms, REDUCTIONS[self.reduction])(0)
            expected = expected if is_float else expected.to(self.dtype).long()
        if len(terms) > 1 and is_float:
            info = torch.finfo(self.dtype)
            sizes = getattr(terms.abs(), REDUCTIONS[self.reduction])(0)
            allowed = len(terms) * (info.eps * sizes + info.tiny)
            allowed = allowed.where(terms.abs().sum(0).maximum(sizes) < info.max, torch.nan)
        is_wrong = (got != expected) & ~((got - expected).abs() <= allowed)
        if not (is_wrong := is_wrong & ~(expected + allowed).isnan()).any():
            return ""
        first, last = is_wrong.nonzero()[[0, -1], 0].tolist()
        return (
            f"rank {rank} is wrong in {int(is_wrong.sum()):,} of {len(got):,} elements, from "
            f"{first} to {last}; at {first}, got {got[first].item():.7g}, expected "
            f"{expected[first].item():.7g}, and {allowed[first].item():.2e} is allowed"
        )
