"""What a test may need of a backend."""

from shardcheck.protocol.messages import BackendInfo

CAPABILITIES = {
    "bf16": "computes and communicates in bfloat16",
    "fp16": "computes and communicates in float16",
    "float64": "computes and communicates in float64",
    "float8": "stores and copies float8 tensors",
    "device_memory": "keeps its tensors apart from the host's",
    "pinned_memory": "pins host memory",
    "memory_stats": "reports current and peak allocated bytes",
    "streams": "has real streams and events",
    "reduce_avg": "reduces with AVG",
    "reduce_premul_sum": "reduces with PREMUL_SUM",
    "send_recv": "sends and receives between two ranks",
    "coalesced_gather": "has the coalesced all-gather in which DTensor.full_tensor() ends",
    "compile": "runs torch.compile with aot_eager",
    "codegen": "runs torch.compile with its own compiler",
    "graphs": "captures and replays graphs",
    "group_allocator": "allocates buffers from the process group",
    "symmetric_memory": "has symmetric memory",
    "stream_order": "can tell which operations are ordered, and fails on a race",
}

UNCOMMON = frozenset({"graphs", "group_allocator", "symmetric_memory", "stream_order"})
"""A backend has these only if it `offers` them. It has the others unless it `lacks` them."""


def why_devices_do_not_fit(info: BackendInfo, wanted: int) -> str:
    """Why one machine cannot give this many ranks a device each; empty if it can."""
    if info.devices is not None and info.devices < wanted and not info.shares_devices:
        hint = "; with cuda:gloo, ranks share a device" if info.collectives == "nccl" else ""
        return f"needs {wanted} devices, and {info.name} has {info.devices}{hint}"
    if info.sizes and wanted not in info.sizes:
        allowed = ", ".join(map(str, info.sizes))
        return f"needs a group of {wanted} devices, and {info.name} forms only those of {allowed}"
    return ""
