"""A floor under the number of tests that a backend must execute."""

from collections import Counter
from collections.abc import Iterable, Mapping

from shardcheck.results.files import Result


def parse(text: str) -> dict[str, int]:
    """`cpu=500,cuda=450`."""
    floors = {}
    for part in filter(None, map(str.strip, text.split(","))):
        backend, _, number = map(str.strip, part.partition("="))
        if not backend or not number.isdecimal():
            raise ValueError(f"expected BACKEND=COUNT, as in cuda=500, not {part!r}")
        floors[backend] = int(number)
    return floors


def shortfalls(floors: Mapping[str, int], results: Iterable[Result]) -> list[str]:
    counted = {(r.backend, r.id, r.size) for r in results if r.executed and not r.passed_on_host}
    executed = Counter(backend for backend, *_ in counted)
    return [
        f"{backend} executed {executed[backend]} tests, and {floor} are required"
        for backend, floor in floors.items()
        if executed[backend] < floor
    ]
