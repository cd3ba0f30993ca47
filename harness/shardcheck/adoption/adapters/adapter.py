"""What an adapter says about its harness."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from shardcheck.adoption.adapters.launcher import HarnessLauncher
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


class Requirements(NamedTuple):
    """What one run of a test needs."""

    size: int
    """The number of ranks, which the test's id shows."""
    processes: int
    timeout: float | None = None


class Adapter(ABC):
    """Has a harness call the launcher wherever it would start processes. A rank has one of each."""

    def __init__(self, launcher: HarnessLauncher) -> None:
        self.launcher, self.devices = launcher, launcher.devices

    @staticmethod
    @abstractmethod
    def recognises(cls: type) -> bool:
        """Whether the test class is of this harness. It must import nothing."""

    @abstractmethod
    def adopt(self, item: pytest.Function) -> Iterator[Requirements]:
        """Prepare a collected test, and give a shape for each time that it is to run."""

    def names(self, item: pytest.Function, names: list[str]) -> list[str]:
        """Returns the names of a test's classes and its own, as every backend shows them."""
        return names


def patch(owner: Any, /, **values: Any) -> None:
    """Replace attributes of a harness's class or module, for the life of the rank."""
    for name, value in values.items():
        patches.replace(Reason.HARNESS, owner, name, value)
