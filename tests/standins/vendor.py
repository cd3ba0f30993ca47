"""Stands in for vendors' software. Loaded into a probe or rank, it notes what is asked of it."""

import json
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

WATCHED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "PT_HPU_LAZY_MODE",
    "HLS_MODULE_ID",
)
WATCHED += (
    "HABANA_VISIBLE_MODULES",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "NCCL_HOSTID",
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_DISABLE",
)


def note(event):
    variables = {name: os.environ[name] for name in WATCHED if name in os.environ}
    with open("events.jsonl", "a") as log:
        log.write(json.dumps({"event": event, **variables}) + "\n")


def provide(device_type, library, count, **extra):
    """Give torch a device module, and a collective library by that name."""
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "get_device_name": lambda index: "stand-in",
        "get_device_capability": lambda: (7, 5),
        "get_device_properties": lambda index: SimpleNamespace(has_fp64=False),
        "set_device": lambda index: note(f"set_device {index}"),
    }
    vars(torch)[device_type] = SimpleNamespace(**functions | extra)
    known = dist.is_backend_available
    dist.is_backend_available = lambda name: name == library or known(name)
