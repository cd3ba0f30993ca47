"""What the runs of a check leave on disk. Equal tensors, such as replicas, are kept once."""

import io
import os
import pickle
import zlib
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from shardcheck.oracle import shards

_LEAST_BYTES = 2**16
"""A smaller tensor gets no file of its own."""


class Store:
    """Tensors and records on disk. Its folder is private, so its pickles are our own."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def explain(self, error: OSError) -> str:
        return f"a step does not fit in {self.folder.parent}: {error.strerror}. Set TMPDIR."

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values of a host tensor, mapped from a file so that they take no memory."""
        return tensor if tensor.nbytes < _LEAST_BYTES else _mapped(*self._written(tensor))

    def _written(self, tensor: torch.Tensor) -> tuple[str, str, tuple[int, ...]]:
        if not (path := getattr(tensor, "stored_at", "")):
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
            halves = (zlib.crc32(half) for half in (data[: len(data) // 2], data[len(data) // 2 :]))
            path = str(self.folder / "{}-{:08x}{:08x}".format(len(data), *halves))
            if not os.path.exists(path):
                Path(draft := f"{path}.{os.getpid()}").write_bytes(data)
                os.replace(draft, path)
        return path, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)

    def dumps(self, value: Any) -> bytes:
        """Pickles a value, whose tensors will come back as plain ones on the host."""

        def reduce(each: Any) -> Any:
            if not isinstance(each, torch.Tensor) or each.layout != torch.strided:
                return NotImplemented
            if not hasattr(each, "stored_at"):
                each = shards.local_shard(shards.local(each))["values"]
            if each.nbytes >= _LEAST_BYTES:
                return _mapped, self._written(each)
            data = each.reshape(-1).view(torch.uint8).numpy().tobytes()
            return _from_bytes, (data, each.dtype, tuple(each.shape))

        kind = type("Pickler", (pickle.Pickler,), {"reducer_override": staticmethod(reduce)})
        kind(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def save(self, name: str, value: Any) -> None:
        (draft := self.folder / f".{name}").write_bytes(self.dumps(value))
        draft.replace(self.folder / name)

    def load(self, prefix: str) -> dict[int, Any]:
        """Loads the files named `prefix-RANK`, by rank."""
        paths = {int(p.name.rpartition("-")[2]): p for p in self.folder.glob(f"{prefix}-*")}
        return {rank: pickle.loads(paths[rank].read_bytes()) for rank in sorted(paths)}

    def numbers(self, name: str) -> list[int]:
        """The steps of which one run's first rank has left a record."""
        found = (path.name[len(name) : -2] for path in self.folder.glob(f"{name}[0-9]*-0"))
        return sorted(map(int, found))

    def steps(self, name: str, start: int = 1) -> list[dict[int, Any]]:
        """The records of one run: for each step from `start` on, each rank's."""
        return list(takewhile(bool, (self.load(f"{name}{step}") for step in count(start))))


@lru_cache(2**14)
def _mapped(path: str, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """One object for one file, so that `is` tells replicas. Nothing may write to it."""
    size = torch.Size(shape).numel()
    tensor = torch.from_file(path, False, size, dtype=getattr(torch, dtype), device="cpu").view(
        shape
    )
    tensor.stored_at = path  # type: ignore[attr-defined]
    return tensor


def _from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
