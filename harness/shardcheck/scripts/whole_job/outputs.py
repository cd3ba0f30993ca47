"""What a skipped forward returns: new tensors with the shapes that the real one would give."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardcheck.compat.tensors import tree_leaves, tree_map
from shardcheck.oracle import shards
from shardcheck.oracle.pytrees import map_tensors, tensors_in

Shapes = tuple[tuple[int, ...], ...]
_MOST_VALUES, _MOST_SAMPLES = 4096, 256
"""A result of up to so many elements keeps its values, as a loss must."""
_PLAIN = (type(None), bool, int, float, str, Tensor)


def shapes_of(values: Any) -> Shapes:
    return tuple(() if each.is_nested else tuple(each.shape) for each in tensors_in(values))


@dataclass
class _Result:
    """One tensor of an output, without its memory unless it is small."""

    shape: tuple[int, ...]
    sample: Tensor
    requires_grad: bool
    layout: Any = None

    @classmethod
    def of(cls, tensor: Tensor) -> "_Result":
        local = shards.local(tensor.detach())
        sample = local.clone() if local.numel() <= _MOST_VALUES else local.new_empty(0)
        made = cls(tuple(local.shape), sample, tensor.requires_grad)
        if isinstance(tensor, DTensor):
            made.layout = tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()
        return made

    def make(self, shape: tuple[int, ...]) -> Tensor:
        if self.sample.shape == shape:
            made = self.sample.clone()
        else:  # Not zeros, by whose norm a loss may divide.
            made = self.sample.new_full(shape, 0.5 if self.sample.is_floating_point() else 0)
        if self.layout:
            mesh, placements, whole, stride = self.layout
            made = DTensor.from_local(made, mesh, placements, shape=whole, stride=stride)
        if self.requires_grad and torch.is_grad_enabled():
            return _Computed.apply(_ANCHOR, [made])  # type: ignore[no-any-return]
        return made


class _Computed(torch.autograd.Function):
    """Makes a tensor need a gradient, and yet take a write in place, without a copy."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class StandInOutputs:
    """Learns from the real calls of one module with one kind of arguments."""

    def __init__(self) -> None:
        self._samples: dict[Shapes, list[_Result]] = {}
        self._frame: Any = None
        self._most: list[int] = []
        self.is_whole = True
        """Whether the output has nothing but tensors and plain values. A cache is left out."""

    def learn(self, shapes: Shapes, output: Any) -> None:
        def plain(leaf: Any) -> Any:
            is_plain = isinstance(leaf, _PLAIN) or next(tensors_in(leaf), None) is not None
            self.is_whole &= is_plain
            return leaf if is_plain else None

        tensors = list(tensors_in(output))
        sizes = list(map(math.prod, shapes))
        self._most = list(map(max, sizes, self._most or sizes))
        if any(each.layout != torch.strided or each.is_nested for each in tensors):
            return
        if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(output)):
            output = tree_map(plain, copy.copy(output))
        self._frame = map_tensors(lambda tensor: _ANCHOR, output)
        if any(len(results) != len(tensors) for results in self._samples.values()):
            self._samples = {}
        if shapes in self._samples or len(self._samples) < _MOST_SAMPLES:
            self._samples[shapes] = list(map(_Result.of, tensors))

    def is_new(self, shapes: Shapes) -> bool:
        """Whether it has never been called, or never with so much."""
        return not self._samples or self.is_larger(shapes)

    def is_larger(self, shapes: Shapes) -> bool:
        return any(math.prod(each) > most for each, most in zip(shapes, self._most, strict=False))

    def plan(self, shapes: Shapes) -> list[tuple[_Result, tuple[int, ...]]] | None:
        """Returns each output with its shape, if that is known for these inputs."""
        if results := self._samples.get(shapes):
            return [(result, result.shape) for result in results]
        if shapes in self._samples:
            return []
        if len(self._samples) < 2 or self.is_larger(shapes):
            return None
        return self._predicted(shapes)

    def _predicted(self, shapes: Shapes) -> list[tuple[_Result, tuple[int, ...]]] | None:
        """A size of a result has been constant so far, or has always been one of the inputs'."""
        columns, sizes = list(zip(*map(_sizes, self._samples), strict=True)), _sizes(shapes)
        if any(
            {*seen} != {size} and len({*seen}) == 1
            for seen, size in zip(columns, sizes, strict=True)
        ):
            return None
        planned = []
        for results in zip(*self._samples.values(), strict=True):
            dims = list(zip(*(result.shape for result in results), strict=False))
            if results[0].layout or any(len({*d}) > 1 and d not in columns for d in dims):
                return None
            shape = tuple(d[0] if len({*d}) == 1 else sizes[columns.index(d)] for d in dims)
            planned.append((results[-1], shape))
        return planned

    def make(self, plan: list[tuple[_Result, tuple[int, ...]]]) -> Any:
        made = (result.make(shape) for result, shape in plan)
        return map_tensors(lambda _: next(made), self._frame)


def _sizes(shapes: Shapes) -> list[int]:
    """Returns each dimension of the inputs, whole and less one, and the tokens of a batch."""
    dims = [size - less for shape in shapes for size in shape for less in (0, 1)]
    return dims + [math.prod(shape[:2]) for shape in shapes]
