"""Backends are found through the `shardcheck.backends` entry points."""

from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from shardcheck.backend.interface import Backend


@dataclass
class BackendInfo:
    """What a probe found out, for the process that must not touch a device."""

    name: str
    device_type: str = ""
    collectives: str = ""
    problem: str = ""
    """Why it is unavailable; empty if it is available."""
    broken: bool = False
    """Whether the vendor's software is there but failed."""
    simulated: bool = False
    devices: int | None = None
    shares_devices: bool = False
    device_name: str = ""
    lacks: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    expectations: str | None = None


@cache
def declared() -> dict[str, EntryPoint]:
    points = entry_points(group="shardcheck.backends")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def base_name(name: str) -> str:
    """The name without its collective library."""
    return name.partition(":")[0]


def create(name: str) -> Backend:
    """The declared backend of that name, or else the one that `torch.accelerator` reports."""
    point = declared().get(base_name(name))
    if point is None:
        from shardcheck.backend.accelerator import Undeclared

        return Undeclared(name)
    declaration = point.load()
    if not (isinstance(declaration, type) and issubclass(declaration, Backend)):
        raise TypeError(f"the entry point {point.value} must be a subclass of shardcheck.Backend")
    return declaration(name)
