"""What torch knows about a tensor or the running backward, and has no public reader for."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, is_fake
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

__all__ = ["tree_leaves", "tree_map"]  # Their public forms need the package optree.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def outside_modes() -> Iterator[None]:
    """Selective checkpointing would count our operators, and a function mode call our patches."""
    has_modes = torch._C._len_torch_dispatch_stack()
    with _disable_current_modes() if has_modes else nullcontext(), torch._C.DisableTorchFunction():
        yield


def break_graph_if_fake(tensor: torch.Tensor) -> None:
    """Dynamo takes a patched function for torch's own, and tries it on tensors without values."""
    if is_fake(tensor):
        raise DataDependentOutputException(torch.ops.aten.dropout.default)


def has_function_modes() -> bool:
    return bool(torch._C._len_torch_function_stack())


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike the address, it tells apart storages that are empty or freed."""
    return tensor.untyped_storage()._cdata


def plain_parts(value: Any) -> Iterator[torch.Tensor]:
    """The dense tensors that hold the memory of a tensor, which may be a DTensor or the like."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(value, name))
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        yield value


def efficient_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fused kernel's output and log-sum-exps. The public function gives only the first."""
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    output, logsumexp, *_ = attend(query, key, value, None, True)
    return output, logsumexp[..., : query.size(2)]


def efficient_attention_backward(
    gradient: torch.Tensor, inputs: list[torch.Tensor], output: torch.Tensor, sums: torch.Tensor
) -> list[torch.Tensor]:
    """The gradients of the query, the key and the value, with no dropout."""
    differentiate = torch.ops.aten._scaled_dot_product_efficient_attention_backward
    seed, wanted = torch.zeros((), dtype=torch.int64, device="cpu"), [True, True, True, False]
    return list(differentiate(gradient, *inputs, None, output, sums, seed, seed, 0.0, wanted)[:3])


def version(tensor: torch.Tensor) -> int:
    """Returns a tensor's version counter, which grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def print_freed_tensors_safely() -> None:
    """FSDP frees a parameter's storage in place. Printing it, as a traceback does, segfaults."""

    def describe_safely(describe: Any, tensor: torch.Tensor, **options: Any) -> str:
        with suppress(RuntimeError):  # Some kinds of tensor have no storage to ask.
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
            if plain and tensor.numel() and not tensor.untyped_storage().nbytes():
                return f"tensor(<freed storage>, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
        return str(describe(tensor, **options))

    patches.wrap(Reason.FREED, torch._tensor_str, "_str", describe_safely)


def can_use_attention(kernel: Any, call: Any, debug: bool = False) -> bool:
    """Whether the tensors' own device would run this call of attention with that fused kernel."""
    tensors = call.query, call.key, call.value, call.attn_mask
    with torch.nn.attention.sdpa_kernel(kernel), suppress(RuntimeError):
        options = {"enable_gqa": call.enable_gqa}
        torch._fused_sdp_choice(*tensors, call.dropout, call.is_causal, **options)
        return True
    return False


def backward_id() -> int:
    """A number for the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


GRADIENT: Any = torch._C.TensorBase.grad
"""The descriptor of `Tensor.grad`, for reading it past a patch."""
