"""The bytes that a rank's collectives move, if each runs as a ring."""

import math
from collections.abc import Sequence
from typing import Any

from shardcheck.protocol.journal import Call
from shardcheck.protocol.wording import count, name_ranks

_PASSES = {"all_reduce": 2, "barrier": 0, "monitored_barrier": 0, "recv": 0}
"""How often the buffer goes round the ring, if not once."""


class Traffic:
    """One rank's calls and bytes, by collective and group."""

    def __init__(self, rank: int, local_size: int) -> None:
        self._rank, self._local_size = rank, local_size
        self._rows: dict[tuple[str, str], list[float]] = {}
        self._groups: dict[str, tuple[str, int]] = {}

    def add(self, call: Call, itemsize: int) -> None:
        members = call.members
        if len(members) == 1:
            return
        if call.group not in self._groups:
            nodes = len({member // self._local_size for member in members})
            name = f"{_describe(members)} on {count(nodes, 'node')}"
            self._groups[call.group] = name, nodes
        name, nodes = self._groups[call.group]
        size = sum(map(math.prod, call.shapes)) * itemsize
        size *= len(members) if call.op in ("all_gather", "gather", "scatter") else 1
        if call.sends or (call.op == "send" and call.peer is not None):
            parts = [n * itemsize for n in call.sends] or [size]
            inside, outside = self._by_node(members if call.sends else [call.peer or 0], parts)
        else:
            sent = size * _PASSES.get(call.op, 1) * (len(members) - 1) / len(members)
            sent /= len(members) if call.op in ("gather", "scatter") else 1
            outside = sent * nodes / len(members) if nodes > 1 else 0  # One link leaves each node.
            inside = sent - outside
        row = self._rows.setdefault((call.op, name), [0, 0, 0, 0])
        row[:] = map(sum, zip(row, (1, size, inside, outside), strict=True))

    def _by_node(self, peers: Sequence[int], sizes: list[int]) -> tuple[float, float]:
        own, totals = self._rank // self._local_size, [0, 0]
        for peer, size in zip(peers, sizes, strict=True):
            totals[peer // self._local_size != own] += size if peer != self._rank else 0
        return totals[0], totals[1]

    def rows(self) -> list[list[Any]]:
        rows = [[*key, *map(round, numbers)] for key, numbers in self._rows.items()]
        return sorted(rows, key=lambda row: -row[3])


def _describe(members: Sequence[int]) -> str:
    name = name_ranks(members)
    if name.count(",") < 4:
        return name
    return f"{len(members)} ranks ({members[0]}, {members[1]}, ..., {members[-1]})"
