"""The host as a device module. `torch.cpu` has too little of what `torch.cuda` has."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce


class Event:
    """All work is done by the time that it is recorded."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...
    def synchronize(self) -> None: ...


class Stream(torch.cpu.Stream):
    """All work runs at once, and in order."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...


_default_stream = Stream()
_streams, _indices = [_default_stream], [0]


class _Choice:
    """Makes a device or a stream current in a block. As CUDA's, it can be entered again."""

    def __init__(self, stack: list[Any], chosen: Any) -> None:
        self._stack, self._chosen = stack, chosen

    def __enter__(self) -> None:
        self._stack.append(self._stack[-1] if self._chosen is None else self._chosen)

    def __exit__(self, *_: object) -> None:
        self._stack.pop()


def set_device(device: Any) -> None:
    """Notes which of the pretended devices is current.

    Only an index tells one of these devices from another.
    """
    if isinstance(device, int):
        _indices[-1] = device


def sync_batch_norm(self: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    """The host has no kernels for it, so its statistics are summed with their gradients."""
    if (
        not (self.training and dist.is_initialized())
        or dist.get_world_size(self.process_group) == 1
    ):
        return nn.BatchNorm1d.forward(self, input)  # type: ignore[arg-type]
    columns = input.movedim(1, -1).reshape(-1, self.num_features).double()
    terms = (
        columns.sum(0),
        columns.square().sum(0),
        columns.new_full([self.num_features], len(columns)),
    )
    total, squares, count = all_reduce(
        torch.stack(terms), group=self.process_group or dist.group.WORLD
    )
    mean, variance = total / count, squares / count - (total / count).square()
    if self.running_mean is not None and self.running_var is not None:
        steps = self.get_buffer("num_batches_tracked").add_(1)
        share = 1 / float(steps) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.detach().to(self.running_mean), share)
        self.running_var.lerp_(
            (variance * count / (count - 1)).detach().to(self.running_var), share
        )
    output = (columns - mean) * (variance + self.eps).rsqrt()
    output = output * self.weight + self.bias if self.affine else output
    return output.to(input.dtype).view(input.movedim(1, -1).shape).movedim(-1, 1).contiguous()


FUNCTIONS: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "current_device": lambda: _indices[-1],
    "current_stream": lambda device=None: _streams[-1],
    "default_stream": lambda device=None: _default_stream,
    "device": lambda device: _Choice(_indices, device if isinstance(device, int) else None),
    "empty_cache": lambda: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "initial_seed": torch.initial_seed,
    "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
    "manual_seed_all": lambda seed: torch.default_generator.manual_seed(seed),
    "set_stream": lambda stream: _streams.__setitem__(-1, stream),
    "set_device": set_device,
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "stream": lambda stream: _Choice(_streams, stream),
    "synchronize": torch.cpu.synchronize,
}
