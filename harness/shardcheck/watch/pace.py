"""How often `watch` checks every parameter, so that the checks take a small share of the time."""

import time

from shardcheck.protocol.scripts import LONGEST_INTERVAL

_SHARE, _FREE_SECONDS, _FIRST_STEPS = 0.01, 0.05, 2
_ELEMENTS_A_SECOND = 1e11
"""A card reads each value and each gradient twice, at some 2 TB/s, while the host goes on."""


class Pace:
    """Decides how often all parameters of one optimizer are checked.

    Intervals are powers of two, so ranks meet without having to agree.
    """

    def __init__(self) -> None:
        self._last, self._cost, self._spent = time.perf_counter(), 0.0, 0.0

    def is_due(self, step: int) -> bool:
        """Ask once at each step."""
        now, interval = time.perf_counter(), 1
        seconds, self._last = now - self._last, now
        while interval < LONGEST_INTERVAL and self._cost > _SHARE * seconds * interval:
            interval *= 2
        return step <= _FIRST_STEPS or self._spent < _FREE_SECONDS or step % interval == 0

    def note_check(self, began: float, elements: int) -> None:
        self._cost = max(time.perf_counter() - began, elements / _ELEMENTS_A_SECOND)
        self._spent += self._cost
