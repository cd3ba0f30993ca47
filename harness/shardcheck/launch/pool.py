"""A set of warm ranks, and the watch over one step that they all take."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from shardcheck.launch.crew import Crew
from shardcheck.launch.leases import Lease
from shardcheck.protocol import Message, Report
from shardcheck.verdict.judge import whereabouts
from shardcheck.verdict.ledger import Ledger
from shardcheck.verdict.step import RankState, Step

_LOOK_EVERY = 0.1
_GRACE = 0.8
"""After one rank fails, how long others that are still working get to fail likewise."""
_SETTLE = 0.4
"""How long a jam must last. A refused call, or a wait that is about to end, looks like one."""
_HOST_PATIENCE = 20.0
_FIRST_SIGN_OF_LIFE, _SIGN_OF_LIFE_EVERY = 10.0, 30.0


class Console(Protocol):
    """The user's terminal."""

    def printed(self, rank: int, stream: str, text: str) -> None: ...
    def still_running(self, seconds: float, ranks: list[int], collectives: int) -> None: ...
    def converse(self, text: str, wants_line: bool) -> str: ...


class Pool:
    def __init__(self, crew: Crew, console: Console, lease: Lease | None = None) -> None:
        self.crew = crew
        self.lease = lease
        self.size = len(crew.hosts)
        self.ledger = Ledger()
        self.collected: set[str] = set()
        self.promised: object = None
        """The test for which the ranks are keeping wide fixtures alive."""
        self.last_stacks: list[str] = []
        """Where the ranks were when another plugin's time-out interrupted a step."""
        self._console = console

    def step(self, command: str | None, timeout: float, **fields: Any) -> Step:
        """Give every live rank a command, and watch until the outcome is certain."""
        step = Step([RankState() for _ in range(self.size)], self.ledger, timeout)
        step.absent = set(range(self.size)) - self.crew.alive
        step.settles = command != "setup"  # A fixture may post a receive that the test answers.
        if command:
            self.crew.tell(self.crew.alive, command, **fields)
        with self._killed_if_interrupted(step):
            self._watch(step)
            if stuck := step.working():
                self._take_stacks(step, stuck)
                self.crew.kill(stuck)  # The only abort that works on every collective library.
        return step

    def debug(self, rank: int) -> None:
        """Open a post-mortem debugger on a rank that has reported a failure."""
        self.crew.tell([rank], "debug")
        step = Step([RankState() for _ in range(self.size)], Ledger(), float("inf"))
        with self._killed_if_interrupted(step):
            while rank in step.working():
                if received := self.crew.receive(60):
                    self._take(step, *received)

    def kill(self) -> None:
        self.crew.kill()
        if self.lease:
            self.lease.release()

    @contextmanager
    def _killed_if_interrupted(self, step: Step) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                self._take_stacks(step, step.working())
                self.last_stacks = whereabouts(step)
            self.kill()
            raise

    def _watch(self, step: Step) -> None:
        began = time.monotonic()
        next_look, next_sign = began + _LOOK_EVERY, _FIRST_SIGN_OF_LIFE
        first_failure = jammed_since = jam = None
        debugging: set[int] = set()
        while working := step.working():
            if received := self.crew.receive(next_look - time.monotonic()):
                if received[1]["kind"] == "debugger":
                    debugging.add(received[0])
                self._take(step, *received)
            now = time.monotonic()
            if debugging.intersection(working):
                began = now  # The time-out is suspended, and starts again afterwards.
            elif step.troubled:
                first_failure = first_failure or now
                if now - first_failure > _GRACE or step.all_wait_in_vain():
                    break
            if now < next_look:
                continue
            next_look = now + _LOOK_EVERY
            self.crew.order("inspect", self.crew.alive)
            self.crew.give_up_on_silent_hosts(since=began, patience=_HOST_PATIENCE)
            if (latest := step.jam()) != jam:
                jam, jammed_since = latest, now
            if jam and jammed_since and now - jammed_since > _SETTLE and not debugging:
                break
            if now - began > step.timeout:
                step.timed_out = True
                break
            if now - began > next_sign:
                next_sign += _SIGN_OF_LIFE_EVERY
                self._console.still_running(now - began, working, self.ledger.completed)
        step.seconds = time.monotonic() - began

    def _take_stacks(self, step: Step, ranks: Iterable[int]) -> None:
        waiting = self.crew.alive.intersection(ranks)
        self.crew.order("dump", waiting)
        deadline = time.monotonic() + 1
        while waiting and (received := self.crew.receive(deadline - time.monotonic())):
            rank, message = received
            if message["kind"] in ("stack", "exit"):
                waiting.discard(rank)
            if message["kind"] != "report":  # Too late: a stopped rank may have run on meanwhile.
                self._take(step, rank, message)

    def _take(self, step: Step, rank: int, message: Message) -> None:
        state = step.ranks[rank]
        step.ledger.read(rank, message.get("journal", ""))
        for stream, text in message.get("output", {}).items():
            state.output[stream] = state.output.get(stream, "") + text
        match message["kind"]:
            case "report":
                step.reported(rank, Report(**message["report"]))
            case "exit":
                step.exited(rank, message["how"], message.get("stack", ""))
            case "stack":
                state.stack, state.stopped = message["stack"], message["stopped"]
            case "printed":
                self._console.printed(rank, message["stream"], message["text"])
            case "debugger":
                line = self._console.converse(message["text"], message["wants_line"])
                if message["wants_line"]:
                    self.crew.tell([rank], "line", text=line)
