"""`torch.sim`: what `torch.cuda` is to CUDA. Importing this loads the device."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardcheck_sim import build

library = ctypes.CDLL(str(build.library()))
for _function in (library.sim_take_races, library.sim_timeline, library.sim_last_refusal):
    _function.restype = ctypes.c_char_p
library.sim_memory.restype = ctypes.c_int64
library.sim_generator_state.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
_generator = library.sim_generator_state().contents  # The seed and the offset.


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available
_initialized = True  # Without it, `checkpoint` does not restore this device's generator.


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return int(library.sim_device_count())


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Any) -> None:
    torch.accelerator.set_device_index(device)


class _Choice:
    """Makes a device or a stream current in a block. As CUDA's, it can be entered again."""

    def __init__(self, chosen: Any, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._chosen, self._read, self._write, self._before = chosen, read, write, list[Any]()

    def __enter__(self) -> None:
        self._before.append(self._read())
        if self._chosen is not None:
            self._write(self._chosen)

    def __exit__(self, *_: object) -> None:
        self._write(self._before.pop())


def device(index: Any) -> _Choice:
    names_one = isinstance(index, int) or (index and torch.device(index).index is not None)
    return _Choice(index if names_one else None, current_device, set_device)


def synchronize(device: Any = None) -> None:
    library.sim_synchronize()


class Stream(torch.Stream):
    """A stream of the current `sim` device."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:  # As dynamo names a stream that exists.
            return super().__new__(cls, **identity)
        return super().__new__(cls, device or "sim", priority=priority)  # type: ignore[call-arg]

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class Event(torch.Event):
    """An event of the current `sim` device."""

    def __new__(cls, enable_timing: bool = False, *_: bool, **__: Any) -> "Event":
        return super().__new__(cls, "sim", enable_timing=enable_timing)  # type: ignore[call-arg]


def current_stream(device: Any = None) -> torch.Stream:
    return torch.accelerator.current_stream()


def default_stream(device: Any = None) -> torch.Stream:
    current = current_stream()
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


@torch.compiler.disable  # dynamo leaves `torch.cuda` alone too.
def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> _Choice:
    return _Choice(stream, current_stream, set_stream)


def manual_seed(seed: int) -> None:
    _generator[:] = [int(seed), 0]


manual_seed_all = manual_seed


def initial_seed() -> int:
    return int(_generator[0])


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(_generator), dtype=torch.uint8)


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    _generator[:] = state.cpu().clone().view(torch.int64).tolist()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def memory_allocated(device: Any = None) -> int:
    return int(library.sim_memory(False))


def max_memory_allocated(device: Any = None) -> int:
    return int(library.sim_memory(True))


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated  # Nothing is cached.


def memory_stats(device: Any = None) -> dict[str, int]:
    values = {"current": memory_allocated(), "peak": max_memory_allocated()}
    kinds = ("active", "allocated", "requested", "reserved")
    sizes = {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in values.items()}
    return defaultdict(int, sizes)  # CUDA has more keys, such as its number of retries.


def reset_peak_memory_stats(device: Any = None) -> None:
    library.sim_reset_peak_memory()


def _sleep(cycles: int) -> None:
    """Waits as `torch.cuda._sleep` does at 1 GHz. The host waits, since it runs every kernel."""
    time.sleep(cycles / 1e9)


def empty_cache() -> None:
    """Nothing is cached, but a dry run's model of CUDA's allocator is told."""
    library.sim_empty_cache()


def return_at_once() -> None:
    """Makes each later `wait()` hold up only its stream, as on NCCL.

    The host then blocks only when it reads a result.
    """
    library.sim_return_at_once()


def take_races() -> str:
    """The races found since the last call, which then no longer fail the test."""
    return str(library.sim_take_races().decode())


def timeline(on: bool) -> str:
    return str(library.sim_timeline(on).decode())
