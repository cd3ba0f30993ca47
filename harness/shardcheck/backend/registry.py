"""Backends are found through the `shardcheck.backends` entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from shardcheck.backend.interface import Backend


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
