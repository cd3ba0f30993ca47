"""A set of warm ranks, and the watch over one phase that they all run."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from shardcheck.launch.child_watch import ChildWatch
from shardcheck.launch.job import Job
from shardcheck.launch.leases import Lease
from shardcheck.launch.processes import describe_exit
from shardcheck.protocol.journal import Owner
from shardcheck.protocol.messages import (
    Address,
    Collect,
    DebuggerInput,
    DebuggerOutput,
    DumpStacks,
    Exited,
    FromChild,
    MayExit,
    Message,
    Poisoned,
    Poll,
    PostMortem,
    Printed,
    Release,
    Report,
    RunTest,
    SetUp,
    Stacks,
    TearDown,
)
from shardcheck.verdict.judge import all_stacks
from shardcheck.verdict.matching import Matcher
from shardcheck.verdict.phase import Phase, RankState

_POLL_EVERY = 0.1
_GRACE = 0.8
"""After one rank fails, the others get so many seconds to fail in the same way."""
_GRACE_FOR_THE_CAUSE = 10.0
"""The same after a rank lost its peer, which may have closed its group as it failed."""
_STALL = 0.4
"""How long a stall must last. A refused call, or a wait that is about to end, looks like one."""
_SERVER_TIMEOUT = 20.0
_FIRST_PROGRESS, _PROGRESS_EVERY = 10.0, 30.0


class Console(Protocol):
    """The user's terminal."""

    def printed(self, rank: int, stream: str, text: str) -> None: ...
    def still_running(self, seconds: float, ranks: list[int], collectives: int) -> None: ...
    def prompt(self, text: str, wants_input: bool) -> str: ...


class Pool:
    """The ranks of one backend and size, which run one request after another."""

    def __init__(self, job: Job, console: Console, lease: Lease | None = None) -> None:
        self.job = job
        self.lease = lease
        self.size = len(job.servers)
        self.matcher = Matcher()
        self.label = "its start"
        """What it last ran, for the report of a rank that dies while idle."""
        self.last_stacks: list[str] = []
        """The ranks' stacks when an exception here, such as a time-out's, ended a phase."""
        self.kills_the_stuck = True
        """Killing a rank is the only abort that works on every collective library."""
        self.watch: ChildWatch | None = None
        """Over the processes that its tests start."""
        self._console = console
        self._may_exit: dict[int, list[str] | None] = {}

    def run(
        self,
        request: Message | None,
        timeout: float,
        patience: float = math.inf,
        is_decisive: Callable[[int, Message], bool] = lambda rank, message: False,
    ) -> Phase:
        """Send it to every live rank, and watch until the outcome is certain.

        With no request, watch for the report that each rank sends unasked once it has started.
        `is_decisive` sees each rank's messages, and may end the phase.
        """
        phase = Phase([RankState() for _ in range(self.size)], self.matcher, timeout)
        phase.patience = patience
        self._may_exit.clear()
        phase.absent = set(range(self.size)) - self.job.alive
        phase.may_stay_unmatched = _still_alive_after(request)
        if self.watch:
            self.watch.begin_phase()
        if request:
            self.job.send(request)
        with self._killed_if_interrupted(phase):
            self._watch(phase, is_decisive)
            if self.watch:
                self.watch.take_stacks() if phase.working() else self.watch.read()
            if stuck := phase.working():
                self._take_stacks(phase, stuck)
                if self.kills_the_stuck:
                    self.job.kill(stuck)
        return phase

    def debug(self, rank: int) -> None:
        """Open a post-mortem debugger on a rank that has reported a failure."""
        self.job.send(PostMortem(), [rank])
        phase = Phase([RankState() for _ in range(self.size)], Matcher(), float("inf"))
        with self._killed_if_interrupted(phase):
            while rank in phase.working():
                if received := self.job.receive(60):
                    self._take(phase, received)

    def kill(self) -> None:
        self.job.kill()
        if self.watch:
            self.watch.close()
            self.watch = None
        if self.lease:
            self.lease.release()

    @contextmanager
    def _killed_if_interrupted(self, phase: Phase) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                self._take_stacks(phase, phase.working())
                self.last_stacks = all_stacks(phase)
            self.kill()
            raise

    def _watch(self, phase: Phase, is_decisive: Callable[[int, Message], bool]) -> None:
        began = time.monotonic()
        next_poll, next_progress = began + _POLL_EVERY, _FIRST_PROGRESS
        first_failure = stalled_since = stall = None
        debugging: set[int] = set()
        while working := phase.working():
            if received := self.job.receive(next_poll - time.monotonic()):
                if isinstance(received.message, DebuggerOutput):
                    debugging.add(received.index)
                self._take(phase, received)
                if is_decisive(received.index, received.message):
                    break
            now = time.monotonic()
            if debugging.intersection(working):
                began = now  # The time-out is suspended, and starts again afterwards.
            elif phase.failed_ranks:
                first_failure = first_failure or now
                # An expected failure leaves the outcome open: another rank may fail otherwise.
                grace = _GRACE_FOR_THE_CAUSE if phase.has_only_induced_failures() else _GRACE
                # Not after a device-side assert, for which the others may wait for ever.
                is_open = phase.has_only_expected_failures() and not phase.poisoned()
                is_certain = now - first_failure > grace and not is_open
                if is_certain or phase.all_are_deadlocked():
                    break
            if now < next_poll:
                continue
            next_poll = now + _POLL_EVERY
            self.job.send(Poll())
            self.job.give_up_on_silent_servers(since=began, timeout=_SERVER_TIMEOUT)
            if (latest := phase.stall()) != stall:
                stall, stalled_since = latest, now
            if stall and stalled_since and now - stalled_since > _STALL and not debugging:
                break
            if self.watch and self.watch.look() and not debugging:
                break
            if now - began > phase.timeout:
                phase.timed_out = True
                break
            if now - began > next_progress:
                next_progress += _PROGRESS_EVERY
                self._console.still_running(now - began, working, self.matcher.completed)
        phase.seconds = time.monotonic() - began

    def _take_stacks(self, phase: Phase, ranks: Iterable[int]) -> None:
        waiting = self.job.alive.intersection(ranks)
        self.job.send(DumpStacks(), waiting)
        deadline = time.monotonic() + 1
        while waiting and (received := self.job.receive(deadline - time.monotonic())):
            if isinstance(received.message, Stacks | Exited):
                waiting.discard(received.index)
            # A report comes too late: a stopped rank may have run on meanwhile.
            if not isinstance(received.message, Report):
                self._take(phase, received)

    def _take(self, phase: Phase, received: FromChild) -> None:
        rank, state = received.index, phase.ranks[received.index]
        phase.matcher.read(rank, received.journal)
        for stream, text in received.output.items():
            state.output[stream] = state.output.get(stream, "") + text
        match received.message:
            case Report() as report:
                phase.reported(rank, report)
            case Poisoned() as first:
                state.poisoned = state.poisoned or first
            case MayExit(codes):
                self._may_exit[rank] = None if codes is None else list(map(describe_exit, codes))
            case Exited(how) if (ways := self._may_exit.get(rank, [])) is None or how in ways:
                phase.reported(rank, Report("passed"))
            case Exited(how, stack):
                phase.exited(rank, how, stack)
            case Stacks(dump, stopped):
                state.stack, state.stopped = dump, stopped
            case Printed(stream, text):
                self._console.printed(rank, stream, text)
            case DebuggerOutput(text, wants_input):
                line = self._console.prompt(text, wants_input)
                if wants_input:
                    self.job.send(DebuggerInput(line), [rank])


def _still_alive_after(request: Message | None) -> tuple[Owner, ...]:
    """A fixture may post a receive that the test answers, or its own teardown."""
    match request:
        case SetUp():
            return "test", "fixture", "wide fixture"
        case RunTest():
            return "fixture", "wide fixture"
        case TearDown(keep_fixtures=True) | Release(next_test=Address()) | Collect():
            return ("wide fixture",)
    return ()
