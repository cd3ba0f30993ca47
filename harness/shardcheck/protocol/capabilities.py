"""What a test may need of a backend."""

import math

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

SHARED = "shared"
"""The suffix of a backend whose ranks share devices over its own library, as `cuda:shared`."""
SHARING = "ranks share a card, so NVLink and peer access are not tested"
_BYTES_OF_A_RANK = 1155 * 2**20
"""What a rank takes of an H100, for its context and two of NCCL's groups."""


def backend_for(info: BackendInfo, ranks: int) -> BackendInfo:
    """Itself, unless `auto` chose it and so many ranks of one machine have to share its devices."""
    return info.shared if info.shared and ranks > (info.devices or ranks) else info


def ranks_per_device(info: BackendInfo, ranks: int) -> int:
    """Returns how many ranks take turns on a device. A collective is that many times slower."""
    return math.ceil(ranks / info.devices) if info.shares_devices and info.devices else 1


def is_shared(backend: str) -> bool:
    return backend.endswith(f":{SHARED}")


def why_devices_do_not_fit(info: BackendInfo, wanted: int) -> str:
    """Why one machine cannot give this many ranks their devices; empty if it can."""
    if info.devices is not None and info.devices < wanted and not info.shares_devices:
        hint = "; with cuda:shared, ranks share a device" if info.collectives == "nccl" else ""
        return f"needs {wanted} devices, and {info.name} has {info.devices}{hint}"
    sharers = ranks_per_device(info, wanted)
    if info.device_memory and sharers > 1 and sharers * _BYTES_OF_A_RANK > info.device_memory:
        return (
            f"needs {sharers * _BYTES_OF_A_RANK / 2**30:.1f} GiB for the contexts of {sharers} "
            f"ranks on one card, which has {info.device_memory / 2**30:.1f} GiB"
        )
    if info.sizes and wanted not in info.sizes:
        allowed = ", ".join(map(str, info.sizes))
        return f"needs a group of {wanted} devices, and {info.name} forms only those of {allowed}"
    return ""
