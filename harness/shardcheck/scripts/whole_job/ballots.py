"""How the ranks agree to skip a forward. If only some did, their collectives would not match.

They are all on one machine, so they vote through a small file. A forward is skipped only if every
rank comes to it and wants that. A rank that does something else makes the others run theirs in
full, and so a true mismatch shows as it would in the job.
"""

import fcntl
import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

Ballot = tuple[int, int]
"""The number of a step, and that of a forward within it."""
_MOST_PARTINGS = 3
"""The stages of a pipeline may have their own learning rates for good."""
_PATIENCE, _FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 5e-5, 2e-3


class Decision(Enum):
    """What all ranks do with a forward."""

    SKIP = auto()
    RUN = auto()
    CHECK = auto()
    """The forward runs because something is new, so that its step is worth recording."""
    STOP = auto()
    LATE = auto()
    """The forward runs because a rank did not vote in time."""


@dataclass
class _Box:
    """What the file holds."""

    decided: Ballot = (0, 0)
    skipped: Ballot = (0, 0)
    open: Ballot = (0, 0)
    votes: int = 0
    token: object = None
    partings: int = 0
    checks_until: int = 0
    checks_from: int = 0
    stops_at: float = float("inf")


class Ballots:
    """One rank's part in the votes of `voters` ranks."""

    def __init__(self, path: str, voters: int) -> None:
        self._file, self._voters = os.open(path, os.O_RDWR | os.O_CREAT), voters

    @contextmanager
    def _opened(self) -> Iterator[_Box]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            before = os.pread(self._file, 4096, 0)
            yield (box := pickle.loads(before) if before else _Box())
            os.pwrite(self._file, pickle.dumps(box), 0)
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def check_next(self, steps: int) -> None:
        """Has all ranks check that many steps, from the first that none has begun."""
        with self._opened() as box:
            self._check(box, box.decided[0] + 1, steps)

    def _check(self, box: _Box, first: int, steps: int) -> None:
        if first > box.checks_until + 1:
            box.checks_from = first
        box.checks_until = max(box.checks_until, first + steps - 1)

    def stop_soon(self) -> None:
        """Stops all ranks at the first step that none has begun, so that none is left waiting."""
        with self._opened() as box:
            box.stops_at = min(box.stops_at, box.decided[0] + 1)

    def vote(self, ballot: Ballot, wish: Decision, token: object = None) -> Decision:
        """A step at which the ranks' tokens differ is checked."""
        step, is_first = ballot[0], not ballot[1]
        with self._opened() as box:
            if step >= box.stops_at:
                return Decision.STOP
            if ballot > box.decided:
                if box.open != ballot:
                    box.open, box.votes, box.token = ballot, 0, token
                has_parted = token != box.token and box.partings < _MOST_PARTINGS
                if is_first and (wish is Decision.CHECK or has_parted):
                    box.partings += has_parted
                    self._check(box, step, 1)
                box.votes += 1
                if wish is not Decision.SKIP or (is_first and self._is_checked(box, step)):
                    box.decided = ballot
                elif box.votes == self._voters:
                    box.decided = box.skipped = ballot
            if ballot <= box.decided:
                return self._result(box, ballot)
        return self._wait(ballot)

    def _wait(self, ballot: Ballot) -> Decision:
        deadline, pause = time.monotonic() + _PATIENCE, _FIRST_PAUSE
        while True:
            time.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE))
            with self._opened() as box:
                if ballot[0] >= box.stops_at:
                    return Decision.STOP
                if ballot <= box.decided:
                    return self._result(box, ballot)
                is_checked = not ballot[1] and self._is_checked(box, ballot[0])
                if is_checked or time.monotonic() > deadline:
                    box.decided = ballot
                    return Decision.CHECK if is_checked else Decision.LATE

    def _is_checked(self, box: _Box, step: int) -> bool:
        return box.checks_from <= step <= box.checks_until

    def _result(self, box: _Box, ballot: Ballot) -> Decision:
        if box.skipped == ballot:
            return Decision.SKIP
        return (
            Decision.CHECK if not ballot[1] and self._is_checked(box, ballot[0]) else Decision.RUN
        )
