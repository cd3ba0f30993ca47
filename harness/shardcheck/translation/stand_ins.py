"""Answers for what code asks of CUDA only to log it, or to choose a path."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from shardcheck.protocol import cards
from shardcheck.translation.devices import Devices

_COUNTS = ("memory_allocated", "memory_reserved", "memory_cached")
_ACTIONS = (
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction", "ipc_collect"),
    *("range_push", "range_pop", "mark"),
)


@contextmanager
def _range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def stand_in_answers(devices: Devices, is_script: bool) -> dict[str, Any]:
    """A test might assert on a count of memory, so there it has no counterpart."""
    card, name = cards.CARDS[devices.card], f"NVIDIA {devices.card}"
    memory = devices.memory or card.gibibytes * 2**30  # A script may size its batches by that.
    if is_script:
        name = devices.backend.device_name()
    (major, minor), has_bf16 = card.capability, devices.backend.has("bf16")
    answers: dict[str, Any] = {
        **dict.fromkeys(_ACTIONS),
        "get_device_name": name,
        "get_device_capability": card.capability,
        "get_device_properties": SimpleNamespace(
            name=name,
            major=major,
            minor=minor,
            total_memory=memory,
            multi_processor_count=card.multiprocessors,
            warp_size=32,
            gcnArchName=name,
        ),
        "get_arch_list": [f"sm_{major}{minor}"],
        "is_tf32_supported": major >= 8,
        "mem_get_info": (memory, memory),
        "version": cards.NCCL,
    }
    if is_script:
        answers |= {prefix + count: 0 for count in _COUNTS for prefix in ("", "max_")}
        answers |= {"memory_stats": defaultdict(int), "memory_summary": ""}

    def stand_in(name: str, *_: Any, **__: Any) -> Any:
        devices.changes[f"torch.cuda.{name}() got a stand-in answer"] = None
        return answers[name]

    return {name: partial(stand_in, name) for name in answers} | {
        "range": _range,
        "is_bf16_supported": lambda including_emulation=True: has_bf16 and major >= 8,
    }
