"""Passing host values between ranks, apart from the device and the library under test."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.compat import c10d
from shardcheck.world.journal import journal

_ALIGNMENT = 16


class Exchange:
    """A gloo connection of shardcheck's own, which `torch.distributed` does not know of."""

    def __init__(
        self, store: dist.Store, rank: int, members: Sequence[int], name: str = "exchange"
    ) -> None:
        self._store, self._rank, self._size = store, rank, len(members)
        self._members, self._name = list(members), name
        self._gloo: Any = None
        self._narrower: dict[int, Exchange] = {}

    @classmethod
    def within(cls, group: dist.ProcessGroup, members: list[int]) -> "Exchange":
        return cls(c10d.store_of(group), group.rank(), members, f"exchange {group.group_name}")

    def narrowed(self, size: int) -> "Exchange":
        store = dist.PrefixStore(f"narrowed{size}", self._store)
        return self._narrower.setdefault(size, Exchange(store, self._rank, range(size)))

    def __call__(self, value: Any) -> list[Any]:
        data = _encode(value)
        if self._size == 1:
            return [_decode(data)]
        with journal.blocking("world.exchange", self._name, self._members):
            if self._gloo is None:
                store = dist.PrefixStore("exchange", self._store)
                self._gloo = dist.ProcessGroupGloo(store, self._rank, self._size, timedelta(days=1))
            longest = max(map(int, self._gather(torch.tensor([len(data)], device="cpu"))))
            parts = self._gather(torch.cat([data, data.new_zeros(longest - len(data))]))
        return [_decode(part) for part in parts]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self._size)]
        self._gloo.allgather([parts], [tensor]).wait()
        return parts


def _encode(value: Any) -> torch.Tensor:
    """The length of a JSON text, the text, and then the bytes of the tensors that it names."""
    blocks: list[torch.Tensor] = []
    offset = 0

    def place(tensor: Any) -> Any:
        nonlocal offset
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"only tensors and JSON values can be exchanged, not {type(tensor)}")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        raw = flat.copy_(tensor.detach().cpu().reshape(-1)).view(torch.uint8)
        blocks.extend([raw, raw.new_zeros(-len(raw) % _ALIGNMENT)])
        start, offset = offset, offset + len(raw) + len(blocks[-1])
        return {"__tensor__": [str(tensor.dtype).removeprefix("torch."), tensor.shape, start]}

    text = json.dumps(value, default=place).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    header = bytearray(len(text).to_bytes(8, "little") + text)
    return torch.cat([torch.frombuffer(header, dtype=torch.uint8), *blocks])


def _decode(data: torch.Tensor) -> Any:
    end = 8 + int.from_bytes(data[:8].numpy().tobytes(), "little")

    def fetch(entry: dict[str, Any]) -> Any:
        if "__tensor__" not in entry:
            return entry
        name, shape, start = entry["__tensor__"]
        dtype = getattr(torch, name)
        raw = data[end + start : end + start + math.prod(shape) * dtype.itemsize]
        return raw.view(dtype).view(shape)

    return json.loads(data[8:end].numpy().tobytes(), object_hook=fetch)
