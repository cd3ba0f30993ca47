"""What a command concludes about a script."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    """`passed`, `failed`, or `skipped` if it could not be checked."""

    outcome: str
    text: str
    lists: dict[str, list[str]] = field(default_factory=dict)
    """More lines to print, by heading."""
