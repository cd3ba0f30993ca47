"""The `world` marker, and the part of a test's id that names its backend and size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from shardcheck.protocol.capabilities import CAPABILITIES
from shardcheck.protocol.wording import unknown


@dataclass(frozen=True)
class WorldId:
    """A backend and a number of ranks. One pool of ranks serves each."""

    backend: str
    size: int

    def __str__(self) -> str:
        return f"{self.backend}-ws{self.size}"


@dataclass(frozen=True)
class WorldSpec:
    """What a test asks of its world."""

    size: tuple[int, ...] = ()
    min_size: int = 1
    multiple_of: int = 1
    needs: tuple[str, ...] = ()
    timeout: float | None = None
    fresh: bool = False
    init_group: bool = True

    @classmethod
    def parse(cls, markers: Iterable[Mapping[str, Any]]) -> "WorldSpec":
        """Merge markers, nearest first. The nearest value wins, but `needs` add up."""
        merged: dict[str, Any] = {}
        needs: list[str] = []
        for arguments in markers:
            for name, value in arguments.items():
                if name == "needs":
                    needs += _capabilities(value)
                else:
                    merged.setdefault(name, _checked(name, value))
        spec = cls(**merged, needs=tuple(dict.fromkeys(needs)))
        for size in spec.size:
            if not spec.allows(size):
                raise ValueError(f"size={size} contradicts the marker's own {spec.demands()}")
        return spec

    def adopted(self, processes: int) -> "WorldSpec":
        """An adopted test's class gives the size, whatever its markers say."""
        return replace(self, size=(processes,), min_size=1, multiple_of=1, init_group=True)

    def allows(self, size: int) -> bool:
        pinned_elsewhere = self.size and size not in self.size
        return not pinned_elsewhere and size >= self.min_size and size % self.multiple_of == 0

    def sizes(self, requested: Sequence[int]) -> list[int]:
        """The sizes to run at: none if the test allows none of those requested."""
        if self.size:
            return list(self.size)
        if requested:
            return [size for size in requested if self.allows(size)]
        return [math.ceil(max(2, self.min_size) / self.multiple_of) * self.multiple_of]

    def demands(self) -> str:
        parts = [f"size={list(self.size)}"] if self.size else []
        parts += [f"min_size={self.min_size}"] if self.min_size > 1 else []
        parts += [f"multiple_of={self.multiple_of}"] if self.multiple_of > 1 else []
        return ", ".join(parts)


def _checked(name: str, value: Any) -> Any:
    if name == "size":
        sizes = list(value) if isinstance(value, list | tuple | range) else [value]
        if not sizes:
            raise ValueError("size is empty; give at least one, as in size=[2, 4]")
        return tuple(dict.fromkeys(_whole_number(name, size) for size in sizes))
    if name in ("min_size", "multiple_of"):
        return _whole_number(name, value)
    if name == "timeout":
        if value is not None and (type(value) not in (int, float) or not value > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {value!r}")
        return value
    if name in ("fresh", "init_group"):
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}")
        return value
    raise ValueError(unknown("argument", name, (field.name for field in fields(WorldSpec))))


def _whole_number(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return value


def _capabilities(value: Any) -> list[str]:
    names = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    for name in names:
        if not isinstance(name, str) or name not in CAPABILITIES:
            raise ValueError(unknown("capability", name, CAPABILITIES))
    return sorted(names)
