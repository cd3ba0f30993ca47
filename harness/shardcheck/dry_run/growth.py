"""Memory that grows with each step, and the line of the user's code that keeps it."""

import ast
import gc
import linecache
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from shardcheck.protocol.cards import CARDS
from shardcheck.verdict.stacks import short_path
from shardcheck.world.journal import is_a_caller

_CONTAINERS = (list, tuple, dict, set, deque)
_DEPTH = 3
_LONGEST_JOB = 10**6
"""Memory that would not run out within so many steps grows too slowly to report."""
_ADDING = ("append", "appendleft", "extend", "add", "insert", "update", "setdefault")


class GrowthOfSteps:
    """Measures how much device memory each step keeps.

    `size` is what each of the last two steps kept that ran in full, one after the other.
    """

    def __init__(self) -> None:
        self.size, self.times = 0, (0, 0)
        """The times at which the earlier of the two began and ended."""
        self._starts = deque[tuple[int, int, int]](maxlen=3)
        self._first = 0, 0

    def note(self, step: int, time: int, in_use: int) -> None:
        """Takes the bytes in use at the start of a step.

        The first step makes the optimizer's state, and does not count.
        """
        self._starts.append((step, time, in_use))
        steps, times, sizes = zip(*self._starts, strict=True)
        if steps == (step - 2, step - 1, step) and step > 3:
            size = max(min(sizes[1] - sizes[0], sizes[2] - sizes[1]), 0)
            self._first = self._first if self.size else (steps[0], sizes[0])
            self.size, self.times = size, times[:2]

    def is_suspected(self) -> bool:
        """Whether the last step kept memory, so that one more would show if each does."""
        (before, _, old), (step, _, new) = [(0, 0, 0), *self._starts][-2:]
        return step == before + 1 > 2 and new > old and not self.size

    def matters(self, capacity: int | None) -> bool:
        return self.size * _LONGEST_JOB > (capacity or CARDS["H100"].memory)

    def missed_by(self, last_step: int, in_use: int) -> int:
        """What skipped steps would have kept by now, had they run."""
        step, before = self._first
        return max(self.size * (last_step + 1 - step) - (in_use - before), 0)


def keeping_line(is_kept: Callable[[torch.Tensor], bool]) -> str:
    """The statement that adds to a named container which holds such a tensor, if there is one."""
    level: list[Any] = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    level = list(filter(is_kept, level))[:1]
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if is_a_caller(frame.f_code.co_filename)]
    scopes = [frame.f_locals for frame in frames] + [vars(sys.modules["__main__"])]
    files = {str(scope.get("__file__")) for scope in scopes}
    files |= {frame.f_code.co_filename for frame in frames}
    for _ in range(_DEPTH):
        holders = [each for each in gc.get_referrers(*level) if each is not level]
        level = [each for each in holders if isinstance(each, _CONTAINERS)]
        owners = [getattr(each, "__dict__", each) for each in gc.get_referrers(*level)]
        names = {
            name
            for scope in (*scopes, *(owner for owner in owners if isinstance(owner, dict)))
            for name, value in scope.items()
            if any(value is container for container in level)
        }
        for path in sorted(files):
            for line in _lines_that_add_to(names, path):
                return f"{short_path(path)}:{line}"
    return ""


def _lines_that_add_to(names: set[str], path: str) -> Iterator[int]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
            match node:
                case ast.Call(ast.Attribute(target, method)) if method in _ADDING:
                    pass
                case ast.Assign([ast.Subscript(target)]) | ast.AugAssign(target):
                    pass
                case _:
                    continue
            while isinstance(target, ast.Subscript):
                target = target.value
            if getattr(target, "id", getattr(target, "attr", None)) in names:
                yield node.lineno
