"""Starts the runs of a command that checks a script. Each is protected, so none can do harm."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from shardcheck.launch.scripts import ScriptLauncher
from shardcheck.protection import Protection, protected
from shardcheck.protocol.messages import Message
from shardcheck.protocol.scripts import RunConfig, RunScript, Stepped
from shardcheck.protocol.whole_job import Reached
from shardcheck.watch.run import ScriptRun

_ALL_SHOWN, _THEN_EVERY = 3, 5.0
"""The progress of so many steps is shown, and then that of one every so many seconds."""


class Follower:
    """The controller's side of one run. By default it lets the run go its way."""

    lists_writes = False

    def hear(self, rank: int, message: Message) -> Message | None:
        """What it returns is sent to every rank."""
        return None

    @contextmanager
    def during(self, protection: Protection) -> Iterator[None]:
        """Surrounds the run. The files that the script writes exist only inside this block."""
        yield


@dataclass
class Driver:
    """Starts each run of a script, under protection, and shows its progress.

    `folder` is where the runs leave their records.
    """

    launcher: ScriptLauncher
    folder: Path
    say: Callable[[str], object] = lambda text: None

    def run(self, what: str, side: RunConfig, request: RunScript, follower: Follower) -> ScriptRun:
        shown = 0, 0.0

        def hear(rank: int, message: Message) -> Message | None:
            nonlocal shown
            match message:
                case Stepped(optimizer=0, step=step) | Reached(step=step) if not rank:
                    now, (last, when) = time.monotonic(), shown
                    if step > last and (step <= _ALL_SHOWN or now > when + _THEN_EVERY):
                        shown = step, now
                        self.say(f"{what}: step {step:,}")
            return follower.hear(rank, message)

        self.say(f"{what}: starting")
        if request.whole_job:
            ballots = str(self.folder / f"ballots-{uuid.uuid4()}")
            request = replace(request, whole_job=replace(request.whole_job, ballots=ballots))
        launcher = replace(self.launcher, on_message=hear)
        request = replace(request, arguments=side.arguments, ends_at_a_fault=False)
        shared = [self.folder, launcher.server.scratch]  # type: ignore[attr-defined]
        with (
            protected(shared, request.allows_writes, follower.lists_writes) as protection,
            follower.during(protection),
        ):
            return launcher.run(side.backend, side.size, request, protection)

    def with_launcher(self, **changes: object) -> "Driver":
        return replace(self, launcher=replace(self.launcher, **changes))  # type: ignore[arg-type]
