"""The register of rebuilt reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    program: Callable[..., Any]
    address: str
    cause: tuple[str, ...]
    """Patterns for where the fault is and what it is. A message explains it if it has them all."""
    ranks: int
    commands: tuple[str, ...]
    """For a script, what its author would run. A check has none: it is a test."""


REPORTS: dict[str, Report] = {}


def report(path: str, *cause: str, ranks: int = 2, commands: tuple[str, ...] = ()) -> Any:
    def register(program: Callable[..., Any]) -> Any:
        address = f"https://github.com/{path}"
        REPORTS[program.__name__] = Report(program, address, cause, ranks, commands)
        return program

    return register
