"""What each `c10d` op is called, and on what its contract makes the ranks agree."""

from typing import Any

import torch
import torch.distributed as dist

from shardcheck.compat import c10d
from shardcheck.protocol.journal import Call

# The op, its public name, the argument with this rank's contribution, and what must be equal.
OPS = {
    "allreduce_": ("all_reduce", "tensors", "shapes"),
    "allreduce_coalesced_": ("all_reduce", "tensors", "shapes"),
    "reduce_": ("reduce", "tensors", "shapes"),
    "broadcast_": ("broadcast", "tensors", "sizes"),
    "_allgather_base_": ("all_gather", "input_tensor", "sizes"),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "allgather_coalesced_": ("all_gather", "input_list", "sizes"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs", "sizes"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor", "sizes"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "sizes"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs", "sizes"),
    "gather_": ("gather", "input_tensors", "sizes"),
    "scatter_": ("scatter", "output_tensors", "sizes"),
    "alltoall_": ("all_to_all", "input_tensors", "splits"),
    "alltoall_base_": ("all_to_all", "input", "splits"),
    "send": ("send", "tensors", "sizes"),
    "recv_": ("recv", "tensors", "sizes"),
    "recv_any_source_": ("recv", "tensors", "sizes"),
    "barrier": ("barrier", "", "sizes"),
    "monitored_barrier_": ("monitored_barrier", "", "sizes"),
}


def describe(
    name: str, arguments: dict[str, Any], group: dist.ProcessGroup, members: list[int]
) -> Call:
    op, source, equal = OPS[name]
    tensors = flatten(arguments.get(source, []))
    dtype = str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
    call = Call(op, group.group_name, members, dtype, [list(tensor.shape) for tensor in tensors])
    call.is_on_device = any(not tensor.is_cpu for tensor in tensors)
    call.needs = "coalesced_gather" if op == "all_gather" and "coalesced" in name else ""
    if (milliseconds := arguments.get("timeout", -1)) > 0:
        call.timeout = milliseconds / 1000
    elif some := tensors or flatten(arguments.get("tensor", [])):
        call.timeout = c10d.timeout_of(group, some[0].device)
    options = []
    if "reduce_op" in arguments:
        options.append(c10d.reduce_op_name(arguments["reduce_op"]))
    if "root_rank" in arguments:
        options.append(f"root={_global_rank(members, arguments['root_rank'])}")

    agreed: object = None
    if equal == "splits":
        call.sends, call.receives = _splits(arguments, len(members))
    elif equal == "shapes":
        agreed = call.shapes
    else:  # A list of outputs lets each rank contribute a different size.
        compared = flatten(arguments.get(equal, tensors))
        agreed = [tensor.numel() for tensor in compared]
        call.layouts = [list(tensor.shape) for tensor in compared]
    if op in ("send", "recv") and not (tensors[0].is_cpu or tensors[0].is_contiguous()):
        # NCCL moves memory as it lies, so both sides must order their dimensions alike.
        options.append(f"strides={tensors[0].stride()}")
    call.contract = f"{'pair' if op in ('send', 'recv') else name} {dtype} {agreed} {options}"

    if "tag" in arguments:
        call.tag = arguments["tag"] if tensors[0].is_cpu else 0  # NCCL ignores it.
        if (peer := arguments.get("dst", arguments.get("src"))) is not None:
            call.peer = _global_rank(members, peer)
            options.append(f"{'to' if op == 'send' else 'from'}={call.peer}")
        options += [f"tag={call.tag}"] if call.tag else []
    options += [f"sends={call.sends}, receives={call.receives}"] if call.sends else []
    call.options = ", ".join(filter(None, options))
    return call


def flatten(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in flatten(item)]


def work_of(result: Any) -> Any:
    """Returns a call's handle, or None if the library gives none for a synchronous call."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def _global_rank(members: list[int], rank: int) -> int:
    return members[rank] if 0 <= rank < len(members) else rank  # The library refuses the others.


def _splits(arguments: dict[str, Any], size: int) -> tuple[list[int], list[int]]:
    def elements(side: str) -> list[int]:
        if f"{side}_tensors" in arguments:
            return [tensor.numel() for tensor in arguments[f"{side}_tensors"]]
        tensor, rows = arguments[side], arguments[f"{side}_split_sizes"]
        return [n * tensor.shape[1:].numel() for n in rows] or [tensor.numel() // size] * size

    sends, receives = elements("input"), elements("output")
    return (sends, receives) if len(sends) == len(receives) == size else ([], [])
