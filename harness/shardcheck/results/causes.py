"""Groups failures by their cause: the operator that triage named, or else what they all say."""

import re
from collections.abc import Iterable

from shardcheck.protocol.wording import first_line
from shardcheck.results.files import BAD, Result

_WHO_AND_WHERE = re.compile(r"^ranks? [\d, -]+ of \d+ failed(?: first)?(?:, at .*?:\d+)?: ")
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+(?:\.\d+)?(?:e[+-]?\d+)?")


def without_numbers(text: str) -> str:
    """Replaces the numbers in a text by N, except those in a name such as float16."""
    return _NUMBER.sub("N", text)


def error_of(reason: str) -> str:
    return _WHO_AND_WHERE.sub("", first_line(reason))


def by_cause(results: Iterable[Result]) -> dict[str, list[Result]]:
    """The failures among them, with the commonest cause first."""
    groups: dict[str, list[Result]] = {}
    for result in (result for result in results if result.outcome in BAD):
        groups.setdefault(result.cause or without_numbers(error_of(result.reason)), []).append(
            result
        )
    return {
        _title(key, group): group
        for key, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    }


def _title(key: str, group: list[Result]) -> str:
    texts = {result.cause or error_of(result.reason) for result in group}
    return (texts.pop() if len(texts) == 1 else key) or "it failed"


def flakiness(result: Result) -> str:
    return "it failed {} of {} runs".format(*result.flaky or ())
