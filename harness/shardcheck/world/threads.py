"""A rank's other threads: which might issue a collective, and who started each."""

import sys
import threading
from collections.abc import Iterator, Set
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

from shardcheck.compat import python
from shardcheck.protocol.journal import Owner

_NEVER_COMMUNICATE = ("multiprocessing.", "tqdm.", "torch.utils.data.", "torch._inductor.")
unlisted: set[int] = set()
"""The harness's own threads."""


def busy_threads() -> list[threading.Thread]:
    """Returns the busy threads that Python started, other than the caller's."""
    busy = busy_identities({threading.get_ident()})
    return [t for t in threading.enumerate() if t.ident in busy and not python.is_foreign(t)]


def busy_identities(apart_from: Set[int]) -> set[int]:
    """A thread of C++ counts while it runs Python, as for a future's callback."""
    # A variable that held the frames would hold its own, and that cycle keeps tensors alive.
    busy = {i for i, frame in sys._current_frames().items() if not python.is_idle_executor(frame)}
    harmless = (
        thread.ident
        for thread in threading.enumerate()
        if python.thread_module(thread).startswith(_NEVER_COMMUNICATE)
    )
    return busy.difference(apart_from, harmless, unlisted)


class Owners:
    """Keeps track of on whose behalf each thread communicates."""

    def __init__(self) -> None:
        self._now: Owner = "test"
        self._of_fixtures: WeakKeyDictionary[threading.Thread, Owner] = WeakKeyDictionary()
        self._left_by: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()
        self._have_communicated: WeakSet[threading.Thread] = WeakSet()

    @contextmanager
    def setting_up(self, fixture: Owner) -> Iterator[None]:
        before, outer, self._now = set(threading.enumerate()), self._now, fixture
        try:
            yield
        finally:
            for thread in set(threading.enumerate()) - before:
                self._of_fixtures.setdefault(thread, fixture)
            self._now = outer

    def note_call(self) -> tuple[Owner, str]:
        """The calling thread's owner, and the earlier test that left it running, if one did."""
        # `current_thread` would list one of autograd's, and a test may count what it leaves.
        own = (each for each in threading.enumerate() if each.ident == threading.get_ident())
        self._have_communicated.add(thread := next(own, threading.main_thread()))
        return self._of_fixtures.get(thread, self._now), self._left_by.get(thread, "")

    def silent(self) -> set[int]:
        """The threads that Python started, and that have never communicated."""
        threads = (t for t in threading.enumerate() if not python.is_foreign(t))
        silent = {t for t in threads if t not in self._have_communicated}
        return {t.ident or 0 for t in silent - {threading.main_thread()}}

    def end_test(self, test: str) -> list[threading.Thread]:
        """Returns the threads that it leaves running, and that have communicated."""
        left = [t for t in busy_threads() if self._of_fixtures.get(t) != "wide fixture"]
        for thread in left:
            self._left_by.setdefault(thread, test)
        return [thread for thread in left if thread in self._have_communicated]


owners = Owners()
