"""A factor on every tolerance for the length of a test, and what the test's comparisons showed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Tolerance:
    """The factor in force, and the worst comparison made under it."""

    factor: float = 1.0
    worst_error: float | None = None
    """Relative to the reference's largest element."""
    used: float | None = None
    """As a share of what is allowed without the factor."""
    not_compared: list[str] = field(default_factory=list)

    def record(self, error: float, used: float) -> None:
        self.worst_error = max(error, self.worst_error or 0.0)
        self.used = max(used, self.used or 0.0)


_nested = [Tolerance()]


def current() -> Tolerance:
    return _nested[-1]


@contextmanager
def scaled(factor: float) -> Iterator[Tolerance]:
    """It holds for all threads, since a hook may compare on autograd's."""
    _nested.append(Tolerance(factor))
    try:
        yield _nested[-1]
    finally:
        _nested.pop()
