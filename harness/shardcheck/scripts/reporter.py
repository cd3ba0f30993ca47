"""What a script's rank tells the controller."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress

from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import Message, Report, Shutdown
from shardcheck.protocol.scripts import Halt, Heading, Noted, Paused, Proceed


class Reporter:
    """A rank's line to the controller. It raises nothing, as the script might catch that."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self._pid, self._noted = channel, os.getpid(), set[str]()
        self.before_the_end: list[Callable[[], object]] = []
        self._has_ended = False

    def send(self, message: Message) -> None:
        if os.getpid() == self._pid:  # Not from a data loader's worker.
            self.channel.send(message)

    def note(self, text: str, heading: Heading = Heading.NOT_CHECKED) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.send(Noted(heading, text))

    def changed(self, what: str) -> None:
        self.note(what, Heading.CHANGED)

    def warn(self, what: str) -> None:
        self.note(what, Heading.WARNING)

    def halt_if_asked(self) -> None:
        """Halts if the controller has asked for that.

        It is called at a step, and so never in a save.
        """
        has_word = os.getpid() == self._pid and select.select([self.channel], [], [], 0)[0]
        if has_word and isinstance(self.channel.receive(), Halt):
            self.abort(Report("passed"))

    def pause(self, paused: Paused) -> Message | None:
        """Wait for the controller, and return its order. It may end the rank instead."""
        if os.getpid() != self._pid or self._has_ended:
            return None
        for each in () if paused.before else self.before_the_end:  # It has taken all its steps.
            each()
        self.send(paused)
        if isinstance(answer := self.channel.receive(), Proceed):
            return answer.order
        self.abort(Report("passed"))
        return None

    def end(self, report: Report) -> None:
        """Reports the rank's end, and waits until all may go.

        Peers would take an exit for an error.
        """
        if os.getpid() != self._pid or self._has_ended:
            return
        self._has_ended = True
        # A device that has failed may fail again here, and that must not hide the first error.
        with suppress(Exception) if report.outcome == "failed" else nullcontext():
            for each in self.before_the_end:
                each()
        self.send(report)
        with suppress(EOFError, KeyboardInterrupt):
            while not isinstance(self.channel.receive(), Shutdown):
                pass

    def refuse(self, why: str) -> None:
        """End the run as not checked."""
        self.abort(Report("skipped", why, skips_all=True))

    def abort(self, report: Report) -> None:
        """Ends the rank from inside the script's own call.

        It then gets SIGTERM, which it may handle.
        """
        if os.getpid() == self._pid and not self._has_ended:
            self.end(report)
            signal.raise_signal(signal.SIGTERM)
