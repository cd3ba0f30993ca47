"""Makes the inputs of a wrong call as small and as plain as they can be while it stays wrong."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardcheck.compat.tensors import tree_map
from shardcheck.triage.calls import HOST, OperatorCall, relocated
from shardcheck.triage.host_comparison import CannotCompare, HostResult, Mismatch, raised

MOST_LISTED = 64
"""Larger inputs are drawn from a seed, if that fails too."""
_SECONDS = 10.0
_Layout = Callable[[torch.Tensor], torch.Tensor]


def replay(call: OperatorCall, tries: int = 1, seconds: float = _SECONDS) -> Mismatch | None:
    """The first of so many runs on the device that goes wrong."""
    try:
        expected, deadline = HostResult(call), time.monotonic() + seconds
    except CannotCompare:
        return None
    for _ in range(tries):
        try:
            results = call.on_device()
        except Exception as error:
            return raised(error)
        if (found := expected.mismatch(results)) or time.monotonic() > deadline:
            return found
    return None


def drawn(flat: torch.Tensor) -> torch.Tensor:
    """A reproduction draws the same."""
    if not flat.is_floating_point() or len(flat) <= MOST_LISTED:
        return flat
    generator = torch.Generator(HOST).manual_seed(len(flat))
    values = torch.empty(len(flat), dtype=torch.float32, device=HOST)
    return values.normal_(generator=generator).to(flat.dtype)


@dataclass
class Shrinker:
    """Holds the smallest call that is known to fail."""

    call: OperatorCall
    mismatch: Mismatch
    tries: int

    def shrink(self) -> None:
        self._deadline = time.monotonic() + _SECONDS
        for candidate in _single_items(self.call):
            if self._accepts(candidate):
                break
        layouts = (
            each for each in (_contiguous, _similar) if self._accepts(_laid(self.call, each))
        )
        layout = next(layouts, lambda tensor: tensor)
        for size in sorted({n for each in self.call.tensors for n in each.shape}, reverse=True):
            self._cut(size, layout)
        self._accepts(self.call.with_tensors(relocated(self.call.tensors, lambda x, _: drawn(x))))

    def _accepts(self, call: OperatorCall) -> bool:
        found = replay(call, self.tries) if time.monotonic() < self._deadline else None
        if is_alike := found and bool(found.label) == bool(self.mismatch.label):
            self.call, self.mismatch = call, found  # type: ignore[assignment]
        return bool(is_alike)

    def _cut(self, size: int, layout: _Layout) -> None:
        """All dimensions of this size alike, so that the shapes still fit each other."""
        whole, passes, fails = self.call, 0, size

        def still_fails(new: int) -> bool:
            return self._accepts(_laid(_resized(whole, size, new), layout))

        for new in (new for new in (1, 2, 3, 4) if new < size):
            if still_fails(new):
                return
            passes = new
        while fails - passes > 1:
            new = (passes + fails) // 2
            passes, fails = (passes, new) if still_fails(new) else (new, fails)


def _single_items(call: OperatorCall) -> Iterator[OperatorCall]:
    """Yields calls of a `foreach` operator with one item of each of its lists."""
    lists = {name: each for name, each in call.arguments.items() if isinstance(each, list)}
    length = max(map(len, lists.values()), default=0) if call.name.startswith("aten._f") else 0
    for at in range(length if length > 1 else 0):
        single = {name: [each[at]] for name, each in lists.items() if len(each) == length}
        yield replace(call, arguments=call.arguments | single)


def _laid(call: OperatorCall, layout: _Layout) -> OperatorCall:
    return call.with_tensors(list(map(layout, call.tensors)))


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _similar(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the smallest tensor with this one's order of strides, its gaps and its odd offset."""
    strides, step, dense = [0] * tensor.ndim, 1, 1
    for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), tensor.size(dim))):
        if tensor.stride(dim):
            strides[dim] = step + (tensor.stride(dim) > dense)
            step, dense = strides[dim] * tensor.size(dim), tensor.stride(dim) * tensor.size(dim)
    offset = tensor.storage_offset() % 16
    new = torch.zeros(offset + step, dtype=tensor.dtype, device=HOST)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    (new := new.as_strided(tensor.shape, strides, offset))[distinct] = tensor[distinct]
    return new


def _resized(call: OperatorCall, old: int, new: int) -> OperatorCall:
    def cut(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor[tuple(slice(new if size == old else None) for size in tensor.shape)]
        holds_indices = tensor.dtype == torch.int64 and tensor.numel() and new <= tensor.max() < old
        return tensor.clamp(max=new - 1) if holds_indices else tensor

    def number(name: str, value: Any) -> Any:
        is_a_size = (
            type(value) is int and value == old and not name.startswith(("dim", "reduction"))
        )
        return new if is_a_size else value

    smaller = call.with_tensors(list(map(cut, call.tensors)))
    arguments = {
        name: tree_map(lambda each, name=name: number(name, each), value)
        for name, value in smaller.arguments.items()
    }
    return replace(smaller, arguments=arguments)
