"""`sim` without memory behind its large tensors: the Python half of csrc/dry_run.cpp."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardcheck_sim import cudnn_rnn, recurrent
from shardcheck_sim.module import library
from shardcheck_sim.temporaries import temporaries

_FIELDS = ("size", "place", "stream", "line", "allocated", "released", "reusable", "purpose")
_ROW = numpy.dtype([(name, numpy.int64) for name in _FIELDS])
_COUNTS = ("aten::all", "aten::sum", "aten::count_nonzero")
"""These operators give 1 or True, since a script may assert the result or divide by it."""
_HISTOGRAMS = ("aten::histc", "aten::bincount")
_COUNTED_AS = {"addmm_": "addmm", "baddbmm_": "baddbmm", "_int_mm": "mm"}
"""Products for which torch has no formula of their own."""
_MOST_ENUMERATED = 2**21


class DryRun:
    """Making one turns the process's device into a dry one, for good."""

    def __init__(
        self,
        number_line: Callable[[], int],
        on_read: Callable[[], None],
        on_bound: Callable[[str], None],
    ) -> None:
        self._deferred: dict[int, Callable[[], None]] = {}
        self._numbers = count()
        self._libraries = own, aten = [
            torch.library.Library("sim", "FRAGMENT"),
            torch.library.Library("aten", "IMPL"),
        ]
        callbacks: dict[str, Callable[..., Any]] = {
            "line() -> int": number_line,
            "read() -> ()": on_read,
            "bounded(str op) -> ()": on_bound,
            "finish(int number) -> ()": lambda number: self._deferred.pop(number)(),
            "answer(str op, Tensor[] results, int[] input) -> ()": _answer,
            "flops(str op, Any[] arguments, Tensor[] results) -> int": _flops,
            "temporaries(str op, Any[] arguments, Tensor[] results) -> int[]": temporaries,
        }
        for schema, callback in callbacks.items():
            own.impl(own.define(schema), torch.compiler.disable(callback), "CPU")
        # torch has a setting for this one, but that does not reach autograd's threads.
        aten.impl("nonzero", _nonzero, "Meta", allow_override=True)
        aten.impl("_unique2", _unique, "Meta", allow_override=True)
        aten.impl("masked_select", _masked_select, "Meta")
        aten.impl("bincount", _bincount, "Meta", allow_override=True)
        for name in recurrent.LAYERS:
            aten.impl(name, cudnn_rnn.fused(name), "AutogradPrivateUse1", allow_override=True)
        for name in ("sim_flops", "sim_memory_events", "sim_allocation_at", "sim_allocations"):
            getattr(library, name).restype = ctypes.c_int64
        library.sim_mute_log.restype = ctypes.c_bool
        library.sim_start_dry_run()

    def values(self, tensor: Tensor) -> str:
        return ("computed", "assumed", "none")[torch.ops.sim.values(tensor)]

    def assume_values(self, tensor: Tensor) -> None:
        torch.ops.sim.assume_values(tensor)

    def drop_values(self, tensor: Tensor) -> None:
        torch.ops.sim.drop_values(tensor)

    def free_on_host(self, tensor: Tensor) -> None:
        torch.ops.sim.free_on_host(tensor)

    def defer(self, finish: Callable[[], None], outputs: list[Tensor]) -> Any:
        self._deferred[number := next(self._numbers)] = finish
        return torch.ops.sim.defer(number, outputs)

    def flops(self) -> int:
        return int(library.sim_flops())

    def now(self) -> int:
        return int(library.sim_memory_events())

    def allocation_of(self, tensor: Tensor) -> int:
        return int(library.sim_allocation_at(_address(tensor)))

    @contextmanager
    def unlogged(self) -> Iterator[None]:
        was_muted = library.sim_mute_log(True)
        try:
            yield
        finally:
            library.sim_mute_log(was_muted)

    def hand_over(self, logged: Tensor, unlogged: Tensor) -> None:
        library.sim_hand_row_over(_address(logged), _address(unlogged))

    def allocations(self) -> numpy.ndarray:
        rows = numpy.empty(library.sim_allocations(None, ctypes.c_int64(0)), _ROW)
        library.sim_allocations(ctypes.c_void_p(rows.ctypes.data), ctypes.c_int64(len(rows)))
        return rows


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.untyped_storage().data_ptr())


def _answer(op: str, results: list[Tensor], shape: list[int]) -> None:
    """The values of small results that were not computed. docs/dry-run.md states them."""
    for result in results:
        if op in _HISTOGRAMS:  # As evenly as `topk` spreads what they count.
            each, more = divmod(math.prod(shape), result.numel())
            result.copy_(each + (torch.arange(result.numel(), device="cpu") < more))
        elif result.is_floating_point() or result.is_complex() or op in _COUNTS:
            result.fill_(1)
        elif op in ("aten::topk", "aten::sort") and shape:  # So a router spreads its tokens evenly.
            result.copy_(torch.arange(result.numel(), device="cpu").view(result.shape) % shape[-1])
        elif op == "aten::nonzero" and math.prod(shape) <= _MOST_ENUMERATED:
            result.copy_(torch.ones(shape, dtype=torch.bool, device="cpu").nonzero())
        else:
            result.zero_()


def _flops(op: str, arguments: list[Any], results: list[Tensor]) -> int:
    """Counts an operator's FLOPs. torch's formulas cover products, convolutions and attention."""
    name = op.partition("::")[2]  # Our own kernels have the names of aten's.
    packet = getattr(torch.ops.aten, _COUNTED_AS.get(name, name), None)
    if name == "_grouped_mm" and packet not in flop_registry:  # Each row meets one group's matrix.
        return 2 * int(arguments[0].numel() * arguments[1].size(-1))
    if name.endswith(("mm", "mm_")):  # The formulas know no overload that takes a dtype.
        arguments = [each for each in arguments if isinstance(each, Tensor)]
    elif name.startswith("_scaled_dot_product"):  # Older ones know no grouped queries.
        query = arguments[first := int(name.endswith("backward"))]
        for at in (first + 1, first + 2):
            arguments[at] = query.new_empty(*query.shape[:-2], *arguments[at].shape[-2:])
    elif name == "convolution_backward":  # The formula finds each gradient by its place.
        given = iter(results)
        results = [next(given) if wanted else arguments[0] for wanted in arguments[-1]]
    formula = flop_registry.get(packet)
    return (
        int(formula(*arguments, out_val=results if results[1:] else results[0])) if formula else 0
    )


def _nonzero(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.ndim, tensor.numel(), dtype=torch.int64).T


def _unique(
    tensor: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    inverse = tensor.new_empty(tensor.shape if return_inverse else 0, dtype=torch.int64)
    counts = tensor.new_empty(tensor.numel() if return_counts else 0, dtype=torch.int64)
    return tensor.new_empty(tensor.numel()), inverse, counts


def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)
    return tensor.new_empty(shape.numel() if mask.is_meta else int(mask.expand(shape).sum()))


def _bincount(tensor: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if not minlength:
        raise NotImplementedError("its length is that of its largest value")
    return tensor.new_empty(minlength, dtype=torch.int64 if weights is None else weights.dtype)
