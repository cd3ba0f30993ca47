"""What CUDA's kernels allocate while they run, beside their results. A dry run counts it.

Each rule follows the kernel's source. cuDNN has none, so its rules follow what a card allocated for
single calls, which `benchmarks/memory/measure.py` prints.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MULTIPROCESSORS, _THREADS_OF_EACH, _WARP = 132, 2048, 32
"""An H100's."""
_FLOAT = 4
_Rule = Callable[..., list[int]]
_RULES: dict[str, _Rule] = {}


def temporaries(op: str, arguments: list[Any], results: list[Tensor]) -> list[int]:
    """The bytes of each that is alive together with the results. `op` is as in "aten::sum"."""
    rule = _RULES.get(op.partition("::")[2])
    return [size for size in rule(results, *arguments) if size] if rule else []


def _of(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _copy_unless_contiguous(*tensors: Any) -> list[int]:
    return [each.nbytes for each in tensors if torch.is_tensor(each) and not each.is_contiguous()]


@_of("_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm", "native_group_norm")
@_of("topk", "cumsum")
def _contiguous_input(results: list[Tensor], x: Tensor, *_: Any) -> list[int]:
    return _copy_unless_contiguous(x)


@_of("_log_softmax_backward_data", "native_layer_norm_backward", "_fused_rms_norm_backward")
def _contiguous_inputs(results: list[Tensor], gradient: Tensor, x: Tensor, *_: Any) -> list[int]:
    return _copy_unless_contiguous(gradient, x)


@_of("_softmax_backward_data")
def _softmax_backward(
    results: list[Tensor], gradient: Tensor, output: Tensor, *_: Any
) -> list[int]:
    """SoftMax.cu multiplies the gradient by the output first."""
    return [output.nbytes]


@_of("sum", "mean")
def _reduction(results: list[Tensor], x: Tensor, dims: Any = None, *_: Any) -> list[int]:
    """A cast of the input, and the buffer where the blocks of a long column meet (Reduce.cuh)."""
    [result], is_widened = results, x.itemsize == 2 and results[0].dtype == torch.float32
    cast = 0 if is_widened or result.dtype == x.dtype else x.numel() * result.itemsize
    reduced = [dim % x.dim() for dim in dims or ()] if x.dim() else []
    if not (reduced and x.numel()) or any(x.stride(d) == 1 and x.size(d) > 1 for d in reduced):
        return [cast]
    outputs = result.numel()
    vector = math.gcd(outputs, 4)
    threads = 512 // vector
    for_each_thread = math.ceil(x.numel() / outputs / (threads // _WARP))
    blocks = math.ceil(outputs / vector / _WARP)
    room = _MULTIPROCESSORS * _THREADS_OF_EACH // threads
    if for_each_thread < 256 or blocks > room or outputs < _WARP * vector:
        return [cast]
    parts = min(math.ceil(room / blocks), math.ceil(for_each_thread / 16))
    parts = max(parts, math.ceil(for_each_thread / 256))
    return [cast, max(result.itemsize, _FLOAT) * outputs * parts * _WARP * vector]


@_of("embedding_dense_backward")
def _embedding_backward(
    results: list[Tensor], gradient: Tensor, indices: Tensor, rows: int, *_: Any
) -> list[int]:
    """Past 3,072 indices, Embedding.cu sorts them and sums each run of ten in float32."""
    count = indices.numel()
    sums = (count // 10 + min(count, rows)) * gradient.size(-1) * _FLOAT if count > 3072 else 0
    return [*_copy_unless_contiguous(gradient), sums]


@_of("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
def _unreduced_loss(results: list[Tensor], x: Tensor, *_: Any) -> list[int]:
    return [x.nbytes if results[0].numel() < x.numel() else 0]


@_of("sort")
def _sort(results: list[Tensor], x: Tensor, *_: Any) -> list[int]:
    """A long row is sorted by cub, with a second buffer for the keys and two for the indices."""
    return [x.nbytes, *[results[1].nbytes] * 2] if max(x.shape, default=0) > 4096 else []


@_of("_scaled_dot_product_cudnn_attention_backward")
@_of("_scaled_dot_product_efficient_attention_backward")
def _attention_backward(
    results: list[Tensor], gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> list[int]:
    """The query's gradient is summed in float32, and shared heads get one for each of theirs."""
    groups = query.size(1) // key.size(1)
    expanded = (key.nbytes + value.nbytes) * groups if groups > 1 else 0
    return [(query.numel() + query.shape[:-1].numel()) * _FLOAT + expanded]


def _transposed_copies(
    output: Tensor, x: Tensor, weight: Tensor, stride: list[int], groups: int
) -> list[int]:
    """Tensor cores want channels last, so cuDNN copies all three unless it is a plain product."""
    is_product = {*weight.shape[2:], *stride} == {1} and x.shape[2:].numel() % 8 == 0
    has_channels_last = x.stride(1) == 1 and output.stride(1) == 1
    if is_product or has_channels_last or groups == x.size(1) > 1:
        return []
    return [x.nbytes + output.nbytes + weight.nbytes]


@_of("convolution")
def _convolution(results: list[Tensor], x: Tensor, weight: Tensor, *rest: Any) -> list[int]:
    return _transposed_copies(results[0], x, weight, rest[1], rest[-1])


@_of("convolution_backward")
def _convolution_backward(
    results: list[Tensor], gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> list[int]:
    return _transposed_copies(gradient, x, weight, rest[1], rest[-2])
