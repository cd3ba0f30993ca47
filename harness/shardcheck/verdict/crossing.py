"""Two collectives of one shape that ranks make in opposite orders. No library notices that."""

import ast
import linecache
from collections import deque
from contextlib import suppress
from itertools import combinations

from shardcheck.protocol.journal import Call
from shardcheck.verdict.entry import Key, Meeting

_NEAR = 4
"""The second is among this many calls after the first."""
_CARRY_NO_DATA = ("barrier", "monitored_barrier", "new_group", "init_process_group")


class Crossings:
    """A line is known by its text, so that a copy of it in another branch is the same line."""

    def __init__(self) -> None:
        self._recent: dict[Key, deque[dict[int, Call]]] = {}
        self.found: dict[int, tuple[Call, Call]] = {}
        """For two ranks, both calls in the order of each."""

    def take(self, meeting: Meeting) -> None:
        call, key = meeting[0].call, meeting[0].key
        if self.found or call.op in (*_CARRY_NO_DATA, "send", "recv"):
            return
        is_usual = call.unit or all(entry.call.where == call.where for entry in meeting)
        if is_usual and key not in self._recent:
            return
        recent = self._recent.setdefault(key, deque(maxlen=_NEAR))
        later = {} if is_usual else {e.rank: e.call for e in sorted(meeting, key=lambda e: e.rank)}
        for earlier in filter(None, recent) if later else ():
            self.found = self.found or _crossed(earlier, later)
        recent.append(later)


def _crossed(earlier: dict[int, Call], later: dict[int, Call]) -> dict[int, tuple[Call, Call]]:
    orders: dict[tuple[str, str], int] = {}
    for rank, first in earlier.items():
        if first.contract == later[rank].contract:
            orders.setdefault((_text(first), _text(later[rank])), rank)
    for ours, theirs in combinations(orders, 2):
        pairs = {rank: (earlier[rank], later[rank]) for rank in (orders[ours], orders[theirs])}
        if ours == theirs[::-1] and all(ours) and not any(map(_takes_turns, pairs.values())):
            return pairs
    return {}


def _place(call: Call) -> tuple[str, int]:
    path, _, line = call.where.rpartition(":")
    return path, int(line or 0)


def _text(call: Call) -> str:
    """Returns the source of a call's statement, even over several lines.

    Empty if there is no source.
    """
    path, line = _place(call)
    lines = [each.partition("#")[0].strip() for each in linecache.getlines(path)[line - 1 :][:20]]
    for length in range(1, len(lines) + 1):
        if (text := "".join(lines[:length])).count("(") <= text.count(")"):
            return text
    return ""


def _takes_turns(calls: tuple[Call, Call]) -> bool:
    """Whether two calls are meant to meet, as under `if turn == rank:` and its `else:`."""
    (path, first), (other_path, second) = map(_place, calls)
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
            if (
                isinstance(node, ast.If)
                and node.orelse
                and "rank" in ast.unparse(node.test).lower()
            ):
                lines, middle = sorted((first, second)), node.body[-1].end_lineno or 0
                if node.lineno <= lines[0] <= middle < lines[1] <= (node.end_lineno or 0):
                    return path == other_path
    return False
