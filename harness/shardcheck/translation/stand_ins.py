"""Answers for what code asks of CUDA only to log it, or to choose a path."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from shardcheck.compat import builtins
from shardcheck.protocol import cards
from shardcheck.translation.devices import Devices

_COUNTS = ("memory_allocated", "memory_reserved", "memory_cached")
_STATISTICS = ("memory_stats", "host_memory_stats")
_GAUGES = (
    *("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw"),
    *("clock_rate", "get_sync_debug_mode", "range_start"),
)
_ACTIONS = (
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "ipc_collect"),
    *("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"),
    *("range_push", "range_pop", "range_end", "mark", "start", "stop", "set_sync_debug_mode"),
    *builtins.MEMORY_TOOLS,
)


@contextmanager
def _range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _properties(name: str, card: cards.Card, memory: int) -> SimpleNamespace:
    """Returns a card's properties. Those that differ little between cards are an H100's."""
    return SimpleNamespace(
        name=name,
        gcnArchName=name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=memory,
        multi_processor_count=card.multiprocessors,
        uuid=uuid.UUID(int=0),
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board"), 0),
        **dict.fromkeys(("pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=232448,
        shared_memory_per_multiprocessor=233472,
        L2_cache_size=50 * 2**20,
        clock_rate=1980000,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


def stand_in_answers(devices: Devices, is_script: bool) -> dict[str, Any]:
    """A test might assert on a count of memory, so there it has no counterpart."""
    card, name = cards.CARDS[devices.card], f"NVIDIA {devices.card}"
    memory = devices.memory or card.memory  # A script may size its batches by that.
    if is_script and not devices.backend.simulated:
        name = devices.backend.device_name()
    (major, minor), has_bf16 = card.capability, devices.backend.has("bf16")
    answers: dict[str, Any] = {
        **dict.fromkeys(_ACTIONS),
        **dict.fromkeys(_GAUGES, 0),
        "get_device_name": name,
        "get_device_capability": card.capability,
        "get_device_properties": _properties(name, card, memory),
        "get_arch_list": [f"sm_{major}{minor}"],
        "get_gencode_flags": f"-gencode compute=compute_{major}{minor},code=sm_{major}{minor}",
        "get_allocator_backend": "native",
        "get_per_process_memory_fraction": 1.0,
        "can_device_access_peer": True,
        "is_tf32_supported": major >= 8,
        "list_gpu_processes": "",
        "mem_get_info": (memory, memory),
        "version": cards.NCCL,
    }
    if is_script:
        answers |= {prefix + count: 0 for count in _COUNTS for prefix in ("", "max_")}
        answers |= {name: defaultdict[str, int](int) for name in _STATISTICS}
        answers |= {"memory_summary": "", "memory_snapshot": []}

    def stand_in(name: str, *args: Any, **options: Any) -> Any:
        devices.given[name] = [*args, *options.values()]
        devices.changes[f"torch.cuda.{name}() got a stand-in answer"] = None
        return answers[name]

    return {name: partial(stand_in, name) for name in answers} | {
        "range": _range,
        "profile": _range,
        "is_bf16_supported": lambda including_emulation=True: has_bf16 and major >= 8,
    }
