"""Small pieces of the messages that users read."""

import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0-3, 5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), _offset)]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def _offset(numbered: tuple[int, int]) -> int:
    return numbered[1] - numbered[0]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def amount(size: float) -> str:
    """Formats a number of bytes, as in `1.50 GiB`."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.2f} {unit}"
    return f"{size:.0f} B"


def some(names: Sequence[str]) -> str:
    return ", ".join([*names[:8], "..."] if len(names) > 8 else names)


def error_in(report: str) -> str:
    """The last exception's line in a report of pytest's, or else its last line."""
    errors = re.findall(r"^\s*E   (\S.*)", report, flags=re.MULTILINE)
    return str(errors[-1]) if errors else report.strip().rpartition("\n")[2]


def unknown(what: str, word: object, valid: Iterable[str]) -> str:
    """Say that `word` is not a valid `what`, with the nearest one that is."""
    choices = sorted(valid)
    nearest = get_close_matches(str(word).lower(), choices, n=1)
    guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {word!r}.{guess} Choose from: {', '.join(choices)}."


def clip(text: str, limit: int) -> str:
    """Keep both ends of a text that is longer than `limit`."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"


def first_line(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= 300 else line[:297] + "..."


def table(rows: list[list[str]]) -> list[str]:
    """Align rows of cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def meanings(ratio: float, numbers: Mapping[str, int], slack: float) -> list[str]:
    """What a ratio has to do with these numbers, to within a share `slack` of itself."""
    forms = {"": 1, "one over ": -1, "the root of ": 0.5, "one over the root of ": -0.5}
    for form, power in forms.items():
        if found := [
            f"{form}{what} ({number})"
            for what, number in numbers.items()
            if number > 1 and abs(ratio / number**power - 1) <= slack
        ]:
            return found
    return []


def dimensions_named(names: Sequence[str]) -> str:
    return f"the mesh dimension{'s' if len(names) > 1 else ''} {' and '.join(map(repr, names))}"


def no_room() -> str:
    return (
        f"there is no room left in {tempfile.gettempdir()}, where a check keeps its records and "
        "the script's files. Set TMPDIR to a folder on a larger disk"
    )


def setting_name(key: str) -> str:
    return "learning rate" if key == "lr" else key
