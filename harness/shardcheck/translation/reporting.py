"""Answers for what a script asks of CUDA only to log it, or to choose a dtype.

A test might assert on them, so there they have no counterpart.
"""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil

from shardcheck.translation.devices import Devices

_COUNTS = ("memory_allocated", "memory_reserved", "memory_cached")
_ACTIONS = (
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "ipc_collect"),
    *("range_push", "range_pop", "mark"),
)


def harmless_answers(devices: Devices) -> dict[str, Any]:
    major, memory = 8 if devices.backend.has("bf16") else 7, psutil.virtual_memory().total
    name = devices.backend.device_name()
    answers: dict[str, Any] = {
        **{prefix + count: 0 for count in _COUNTS for prefix in ("", "max_")},
        **dict.fromkeys(_ACTIONS),
        "get_device_capability": (major, 0),
        "get_device_properties": SimpleNamespace(
            name=name, major=major, minor=0, total_memory=memory, multi_processor_count=1
        ),
        "mem_get_info": (memory, memory),
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "range": nullcontext(),
    }

    def stand_in(name: str, *_: Any, **__: Any) -> Any:
        devices.changes[f"torch.cuda.{name}() got a stand-in answer"] = None
        return answers[name]

    return {name: partial(stand_in, name) for name in answers}
